//! Lists every type, field and constant of the bindings, each beside the C expression for it.

use std::collections::HashMap;
use std::fmt::Write;
use std::{env, fs};

use quote::ToTokens;
use syn::{Field, Item, Type};

const BINDINGS: &str = "../crates/anyverbs-sys/src/bindings.rs";

fn main() {
    println!("cargo::rerun-if-changed={BINDINGS}");
    let file = syn::parse_file(&fs::read_to_string(BINDINGS).unwrap()).unwrap();
    let mut facts = Facts::default();
    let mut records = Vec::new();
    for item in &file.items {
        match item {
            Item::Struct(item) if matches!(item.fields, syn::Fields::Unnamed(_)) => {
                records.push(("enum", item.ident.to_string(), Vec::new()));
            }
            Item::Struct(item) => {
                records.push(("struct", item.ident.to_string(), item.fields.iter().collect()));
            }
            Item::Union(item) => {
                records.push(("union", item.ident.to_string(), item.fields.named.iter().collect()));
            }
            _ => {}
        }
    }
    facts.fields = records.iter().map(|(_, name, fields)| (name.clone(), fields.clone())).collect();

    for (keyword, name, fields) in &records {
        let opaque =
            fields.iter().any(|field| ["_unused", "_address"].contains(&&*field_name(field)));
        if !opaque && !is_anonymous(name) {
            let c_type = format!("{keyword} {name}");
            facts.add(&format!("sizeof({c_type})"), &format!("size_of::<{name}>()"));
            facts.add(&format!("_Alignof({c_type})"), &format!("align_of::<{name}>()"));
            facts.add_fields(&c_type, name, fields, "", "");
        }
    }
    for item in &file.items {
        if let Item::Const(item) = item {
            let newtype = facts.fields.contains_key(&type_name(&item.ty));
            let name = item.ident.to_string();
            facts.add(&name, &if newtype { format!("{name}.0") } else { name.clone() });
        }
    }
    fs::write(env::var("OUT_DIR").unwrap() + "/facts.rs", format!("&[{}]", facts.text)).unwrap();
}

#[derive(Default)]
struct Facts<'a> {
    fields: HashMap<String, Vec<&'a Field>>,
    text: String,
}

impl<'a> Facts<'a> {
    fn add(&mut self, c: &str, rust: &str) {
        writeln!(self.text, "({c:?}, {rust} as i128),").unwrap();
    }

    /// Adds `fields`, and the members of those whose types have no name in C.
    fn add_fields(&mut self, c_type: &str, root: &str, fields: &[&'a Field], c: &str, rust: &str) {
        for field in fields {
            let name = field_name(field);
            let rust = format!("{rust}{name}");
            let mut c = c.to_owned();
            if !is_anonymous(&name) {
                // A Rust keyword gains an underscore.
                c += name.trim_end_matches('_');
                self.add(
                    &format!("offsetof({c_type}, {c})"),
                    &format!("offset_of!({root}, {rust})"),
                );
                self.add(
                    &format!("sizeof((({c_type} *)0)->{c})"),
                    &format!("size_of::<{}>()", field.ty.to_token_stream()),
                );
                c += ".";
            }
            let inner = type_name(&field.ty);
            if is_anonymous(&inner) {
                self.add_fields(c_type, root, &self.fields[&inner].clone(), &c, &(rust + "."));
            }
        }
    }
}

fn is_anonymous(name: &str) -> bool {
    name.contains("__bindgen")
}

fn field_name(field: &Field) -> String {
    field.ident.as_ref().unwrap().to_string()
}

fn type_name(ty: &Type) -> String {
    match ty {
        Type::Path(path) => path.path.segments.last().unwrap().ident.to_string(),
        _ => String::new(),
    }
}
