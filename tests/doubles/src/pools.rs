//! Stream-ordered pools. Each is one file, whose first word counts the imports of its memory.

use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use rustix::param::page_size;

use crate::copies::Work;
use crate::devices::{HIP_VERSION, SIZE};
use crate::files::{give_away, len_of};
use crate::ranges::{Memory, Source};
use crate::state::{Result, Runtime, Status, acquire, require, valid};
use crate::virtual_memory::Properties;

pub(crate) struct Pool {
    file: Arc<File>,
    gpu: i32,
    handle_type: u32,
    imported: bool,
    accessible: bool,
    /// Whether the other GPU may use it too.
    pub(crate) is_shared: bool,
    exported_as: Option<RawFd>,
}

impl Pool {
    /// Newer HIP backs a pool with virtual memory unless it has a handle type (ROCm/clr,
    /// hipamd/src/hip_mempool_impl.hpp, `MemoryPool::MemoryPool`).
    pub(crate) fn is_virtual_memory(&self) -> bool {
        *HIP_VERSION >= 70_000_000 && self.handle_type == 0
    }
}

/// Adds to the count of imports, and returns it.
fn count_imports(file: &File, step: i64) -> i64 {
    let mut word = [0; 8];
    file.lock().unwrap();
    file.read_exact_at(&mut word, 0).unwrap();
    let count = i64::from_ne_bytes(word) + step;
    file.write_all_at(&count.to_ne_bytes(), 0).unwrap();
    file.unlock().unwrap();
    count
}

impl Runtime {
    fn pool(&mut self, handle: u64) -> Result<&mut Pool> {
        self.pools.get_mut(&handle).ok_or(Status::InvalidValue)
    }

    fn add_pool(&mut self, file: File, gpu: i32, handle_type: u32, imported: bool) -> u64 {
        let (handle, file, accessible) = (self.new_handle(), Arc::new(file), !imported);
        let pool = Pool {
            file,
            gpu,
            handle_type,
            imported,
            accessible,
            is_shared: false,
            exported_as: None,
        };
        self.pools.insert(handle, pool);
        handle
    }

    pub(crate) fn create_pool(&mut self, props: Properties<[u64; 8]>) -> Result<u64> {
        acquire()?;
        let gpu = props.gpu(self)?;
        valid(props.rest == [0; 8])?;
        // HIP lets every handle type through.
        if !self.is_hip() {
            let supported = self.attribute(119, gpu)? as u32;
            require(props.handle_type & !supported == 0, Status::NotSupported)?;
        }
        let file = self.new_file("pool", gpu, page_size())?;
        Ok(self.add_pool(file, gpu, props.handle_type, false))
    }

    pub(crate) fn destroy_pool(&mut self, handle: u64) -> Result {
        self.pools.remove(&handle).map(drop).ok_or(Status::InvalidValue)
    }

    pub(crate) fn set_pool_access(&mut self, handle: u64, access: &[[i32; 3]]) -> Result {
        acquire()?;
        let gpu = self.pool(handle)?.gpu;
        let (is_for_peer, pool) = (self.is_for_peer(access, gpu)?, self.pool(handle)?);
        *if is_for_peer { &mut pool.is_shared } else { &mut pool.accessible } = true;
        Ok(())
    }

    pub(crate) fn alloc_async(&mut self, len: usize, handle: u64, stream: u64) -> Result<u64> {
        acquire()?;
        self.stream(stream)?;
        let pool = self.pool(handle)?;
        valid(!pool.imported && len > 0)?;
        let offset = len_of(&pool.file);
        require(offset.saturating_add(len) <= SIZE, Status::OutOfMemory)?;
        pool.file.set_len((offset + len) as u64).unwrap();
        let start = self.pool_range(handle, offset as u64, len, false)?;
        self.stream(stream)?.work.push(Work::Allocate(start));
        Ok(start)
    }

    fn pool_range(&mut self, pool: u64, offset: u64, len: usize, accessible: bool) -> Result<u64> {
        let (Pool { file, gpu, .. }, source) = (&self.pools[&pool], Source::Pool(pool));
        let memory =
            Memory { file: file.clone(), offset, gpu: *gpu, accessible, is_shared: false, source };
        self.new_range(len, (page_size(), 0), Some(memory))
    }

    pub(crate) fn free_async(&mut self, start: u64, stream: u64) -> Result {
        let pool = self.pool_of(start)?;
        let imports = count_imports(&pool.file, -i64::from(pool.imported));
        assert!(pool.imported || imports == 0, "importers must free memory before its exporter");
        self.stream(stream)?.work.push(Work::Free(start));
        Ok(())
    }

    fn pool_of(&mut self, start: u64) -> Result<&mut Pool> {
        match self.ranges.get(&start).and_then(|range| range.memory.as_ref()) {
            Some(&Memory { source: Source::Pool(handle), .. }) => self.pool(handle),
            _ => Err(Status::InvalidValue),
        }
    }

    pub(crate) fn export_pool(&mut self, handle: u64, handle_type: u32) -> Result<RawFd> {
        acquire()?;
        let is_hip = self.is_hip();
        let pool = self.pool(handle)?;
        valid(handle_type != 0 && handle_type == pool.handle_type && !pool.imported)?;
        match pool.exported_as {
            // HIP gives the same number again, even after its caller has closed it.
            Some(fd) if is_hip => Ok(fd),
            _ => Ok(*pool.exported_as.insert(give_away(&pool.file)?)),
        }
    }

    pub(crate) fn import_pool(&mut self, fd: RawFd, handle_type: u32) -> Result<u64> {
        acquire()?;
        valid(handle_type == 1)?;
        let file = self.open_file("pool", fd);
        assert!(file.is_ok() || !self.is_hip(), "HIP maps any descriptor, and trusts the contents");
        Ok(self.add_pool(file?, self.current()?, handle_type, true))
    }

    pub(crate) fn export_pointer(&mut self, start: u64) -> Result<[u64; 8]> {
        acquire()?;
        valid(self.pool_of(start)?.exported_as.is_some())?;
        let Memory { file, offset, accessible, .. } = self.memory_at(start, 1)?;
        assert!(accessible, "an importer could use the memory before it is allocated");
        let len = self.ranges[&start].len as u64;
        Ok([file.metadata().unwrap().ino(), offset, len, 0, 0, 0, 0, 0])
    }

    pub(crate) fn import_pointer(&mut self, handle: u64, data: [u64; 8]) -> Result<u64> {
        acquire()?;
        let ([inode, offset, len, ..], pool) = (data, self.pool(handle)?);
        valid(pool.imported && inode == pool.file.metadata().unwrap().ino())?;
        valid(offset.saturating_add(len) <= len_of(&pool.file) as u64)?;
        count_imports(&pool.file, 1);
        let (gpu, accessible) = (pool.gpu, pool.accessible);
        // HIP before 7.14 maps it for GPU 0 and its peers, whichever is current (ROCm/clr,
        // hipamd/src/hip_mempool.cpp, `hipMemPoolImportFromShareableHandle`).
        let is_for_first = self.is_hip() && *HIP_VERSION < 71_400_000;
        let accessible = accessible && (!is_for_first || gpu == 0 || self.are_peers(gpu, 0)?);
        self.pool_range(handle, offset, len as usize, accessible)
    }
}
