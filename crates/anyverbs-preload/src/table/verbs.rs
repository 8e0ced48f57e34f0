// The public symbols of libibverbs, by version. `library/exports.rs` explains the routes.
exports! {
    "IBVERBS_1.0" {
        fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel
            = verb(context);
        fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int = verb(channel);
        fn ibv_get_sysfs_path() -> *const c_char = next_or(c"/sys".as_ptr());
        fn ibv_read_sysfs_file(
            folder: *const c_char, file: *const c_char, buffer: *mut c_char, size: usize
        ) -> c_int = own(sysfs::calls::read_file);
        fn ibv_rate_to_mult(rate: ibv_rate) -> c_int = own(rates::to_multiple);
        fn mult_to_ibv_rate(multiple: c_int) -> ibv_rate = own(rates::from_multiple);
        fn ibv_copy_qp_attr_from_kern(to: *mut ibv_qp_attr, from: *const kernel::QpAttr)
            = own(kernel::qp_attr_from);
        fn ibv_copy_path_rec_from_kern(to: *mut kernel::UserPath, from: *const kernel::Path)
            = own(kernel::path_from);
        fn ibv_copy_path_rec_to_kern(to: *mut kernel::Path, from: *const kernel::UserPath)
            = own(kernel::path_to);
    }
    "IBVERBS_1.1" {
        fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device = own(devices::list);
        fn ibv_free_device_list(list: *mut *mut ibv_device) = own(devices::free_list);
        fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char = own(devices::name);
        fn ibv_get_device_guid(device: *mut ibv_device) -> __be64 = verb(device);
        fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context = verb(device);
        fn ibv_close_device(context: *mut ibv_context) -> c_int = verb(context);
        fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int
            = own(waits::async_event);
        fn ibv_ack_async_event(event: *mut ibv_async_event) = verb(event);
        fn ibv_register_driver(name: *const c_char, init: *mut c_void) = next_or(());

        fn ibv_fork_init() -> c_int = verb(devices::Process);
        fn ibv_dontfork_range(base: *mut c_void, size: usize) -> c_int = next_or(0);
        fn ibv_dofork_range(base: *mut c_void, size: usize) -> c_int = next_or(0);

        fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> c_int
            = verb(context);
        fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut _compat_ibv_port_attr)
            -> c_int = verb(context);
        fn ibv_query_gid(context: *mut ibv_context, port: u8, index: c_int, gid: *mut ibv_gid)
            -> c_int = verb(context);
        fn ibv_query_pkey(context: *mut ibv_context, port: u8, index: c_int, pkey: *mut __be16)
            -> c_int = verb(context);

        fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd = verb(context);
        fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int = verb(pd);
        fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_int)
            -> *mut ibv_mr = verb(pd);
        fn ibv_rereg_mr(
            mr: *mut ibv_mr, flags: c_int, pd: *mut ibv_pd, addr: *mut c_void, length: usize,
            access: c_int
        ) -> c_int = verb(mr);
        fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int = verb(mr);

        fn ibv_create_cq(
            context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void,
            channel: *mut ibv_comp_channel, vector: c_int
        ) -> *mut ibv_cq = verb(context);
        fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int = verb(cq);
        fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int = verb(cq);
        fn ibv_get_cq_event(
            channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq, cq_context: *mut *mut c_void
        ) -> c_int = own(waits::cq_event);
        fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) = verb(cq);

        fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq = verb(pd);
        fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> c_int
            = verb(srq);
        fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int = verb(srq);
        fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int = verb(srq);

        fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp = verb(pd);
        fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int = verb(qp);
        fn ibv_query_qp(
            qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int, init: *mut ibv_qp_init_attr
        ) -> c_int = verb(qp);
        fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int = verb(qp);
        fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int = verb(qp);
        fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int = verb(qp);

        fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah = verb(pd);
        fn ibv_init_ah_from_wc(
            context: *mut ibv_context, port: u8, wc: *mut ibv_wc, grh: *mut ibv_grh,
            attr: *mut ibv_ah_attr
        ) -> c_int = verb(context);
        fn ibv_create_ah_from_wc(pd: *mut ibv_pd, wc: *mut ibv_wc, grh: *mut ibv_grh, port: u8)
            -> *mut ibv_ah = verb(pd);
        fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int = verb(ah);
        fn ibv_resolve_eth_l2_from_gid(
            context: *mut ibv_context, attr: *mut ibv_ah_attr, mac: *mut u8, vlan: *mut u16
        ) -> c_int = cards(context, -NO, "resolve a MAC address", "Ethernet addresses");

        fn ibv_wc_status_str(status: c_int) -> *const c_char = own(names::wc_status);
        fn ibv_node_type_str(node: c_int) -> *const c_char = own(names::node_type);
        fn ibv_port_state_str(state: c_int) -> *const c_char = own(names::port_state);
        fn ibv_event_type_str(event: c_int) -> *const c_char = own(names::event_type);
        fn ibv_rate_to_mbps(rate: ibv_rate) -> c_int = own(rates::to_mbps);
        fn mbps_to_ibv_rate(mbps: c_int) -> ibv_rate = own(rates::from_mbps);
        fn ibv_copy_ah_attr_from_kern(to: *mut ibv_ah_attr, from: *const kernel::AhAttr)
            = own(kernel::ah_attr_from);
    }
    "IBVERBS_1.5" {
        fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: __be16) -> c_int
            = verb(context);
    }
    "IBVERBS_1.6" {
        fn ibv_qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex = verb(qp);
    }
    "IBVERBS_1.7" {
        fn ibv_reg_mr_iova(
            pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_int
        ) -> *mut ibv_mr = verb(pd);
    }
    "IBVERBS_1.8" {
        fn ibv_reg_mr_iova2(
            pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_uint
        ) -> *mut ibv_mr = verb(pd);
    }
    "IBVERBS_1.9" {
        fn ibv_get_device_index(device: *mut ibv_device) -> c_int = verb(device);
    }
    "IBVERBS_1.10" {
        fn ibv_import_device(fd: c_int) -> *mut ibv_context
            = cards(devices::Descriptor(fd), null_mut(), "import a device", SHARING);
        fn ibv_import_pd(context: *mut ibv_context, handle: u32) -> *mut ibv_pd
            = cards(context, null_mut(), "import a protection domain", SHARING);
        fn ibv_unimport_pd(pd: *mut ibv_pd)
            = cards(pd, (), "unimport a protection domain", SHARING);
        fn ibv_import_mr(pd: *mut ibv_pd, handle: u32) -> *mut ibv_mr
            = cards(pd, null_mut(), "import a memory region", SHARING);
        fn ibv_unimport_mr(mr: *mut ibv_mr) = cards(mr, (), "unimport a memory region", SHARING);
        fn ibv_query_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int
            = probe(qp);
        fn ibv_set_ece(qp: *mut ibv_qp, ece: *mut ibv_ece) -> c_int
            = probe(qp);
    }
    "IBVERBS_1.11" {
        fn _ibv_query_gid_ex(
            context: *mut ibv_context, port: u32, index: u32, entry: *mut ibv_gid_entry, flags: u32,
            size: usize
        ) -> c_int = verb(context);
        fn _ibv_query_gid_table(
            context: *mut ibv_context, entries: *mut ibv_gid_entry, count: usize, flags: u32,
            size: usize
        ) -> isize = verb(context);
    }
    "IBVERBS_1.12" {
        fn ibv_reg_dmabuf_mr(
            pd: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: c_int
        ) -> *mut ibv_mr = verb(pd);
    }
    "IBVERBS_1.13" {
        fn ibv_is_fork_initialized() -> ibv_fork_status = verb(devices::Process);
        fn ibv_import_dm(context: *mut ibv_context, handle: u32) -> *mut ibv_dm
            = cards(context, null_mut(), "import device memory", SHARING);
        fn ibv_unimport_dm(dm: *mut ibv_dm) = cards(dm, (), "unimport device memory", SHARING);
    }
    "IBVERBS_1.14" {
        fn ibv_query_qp_data_in_order(qp: *mut ibv_qp, op: ibv_wr_opcode, flags: u32) -> c_int
            = verb(qp);
    }
    "IBVERBS_1.15" {
        fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *mut ibv_mr_init_attr) -> *mut ibv_mr = verb(pd);
        fn ibv_alloc_dmah(context: *mut ibv_context, attr: *mut ibv_dmah_init_attr) -> *mut ibv_dmah
            = cards(context, null_mut(), "allocate a DMA handle", "DMA handles");
        fn ibv_dealloc_dmah(dmah: *mut ibv_dmah) -> c_int
            = cards(dmah, NO, "free a DMA handle", "DMA handles");
    }
    "IBVERBS_1.16" {
        fn ibv_query_port_speed(context: *mut ibv_context, port: u32, speed: *mut u64) -> c_int
            = verb(context);
        fn ibv_dm_export_dmabuf_fd(dm: *mut ibv_dm) -> c_int
            = cards(dm, -1, "export device memory", "dma-buf export");
    }
    "IBVERBS_1.17" {
        fn ibv_alloc_buf(pd: *mut ibv_pd, size: usize, buf: *mut *mut ibv_buf) -> *mut c_void
            = own(buffers::allocate);
        fn ibv_free_buf(buf: *mut ibv_buf) = own(buffers::free);
        fn ibv_reg_buf_mr(
            pd: *mut ibv_pd, buf: *mut ibv_buf, addr: *mut c_void, length: usize, access: c_int
        ) -> *mut ibv_mr = verb(pd);
    }
    "IBVERBS_1.18" {
        fn ibv_export_buf_dmabuf_fd(buf: *mut ibv_buf) -> c_int = own(buffers::export);
        fn _ibv_query_comp_cntr_caps(
            context: *mut ibv_context, caps: *mut ibv_comp_cntr_caps, size: usize
        ) -> c_int = cards(context, NO, "query the limits of counters", COUNTERS);
        fn ibv_create_comp_cntr(context: *mut ibv_context, attr: *mut ibv_comp_cntr_init_attr)
            -> *mut ibv_comp_cntr = cards(context, null_mut(), "create a counter", COUNTERS);
        fn ibv_destroy_comp_cntr(counter: *mut ibv_comp_cntr) -> c_int
            = cards(counter, NO, "destroy a counter", COUNTERS);
        fn ibv_qp_attach_comp_cntr(
            qp: *mut ibv_qp, counter: *mut ibv_comp_cntr, attr: *mut ibv_qp_attach_comp_cntr_attr
        ) -> c_int = cards(qp, NO, "attach a counter", COUNTERS);
        fn ibv_set_comp_cntr(counter: *mut ibv_comp_cntr, value: u64) -> c_int
            = cards(counter, NO, "set a counter", COUNTERS);
        fn ibv_set_err_comp_cntr(counter: *mut ibv_comp_cntr, value: u64) -> c_int
            = cards(counter, NO, "set a counter", COUNTERS);
        fn ibv_inc_comp_cntr(counter: *mut ibv_comp_cntr, amount: u64) -> c_int
            = cards(counter, NO, "add to a counter", COUNTERS);
        fn ibv_inc_err_comp_cntr(counter: *mut ibv_comp_cntr, amount: u64) -> c_int
            = cards(counter, NO, "add to a counter", COUNTERS);
        fn ibv_read_comp_cntr(counter: *mut ibv_comp_cntr, value: *mut u64) -> c_int
            = cards(counter, NO, "read a counter", COUNTERS);
        fn ibv_read_err_comp_cntr(counter: *mut ibv_comp_cntr, value: *mut u64) -> c_int
            = cards(counter, NO, "read a counter", COUNTERS);
    }
    // Programs import these under the private version, which changes with each release.
    "" {
        // Our own: the copy of soft0 in a Rust program calls it.
        fn soft0_has_own_stats() = own(anyverbs_soft::leave_stats_to_another);
        fn ibv_query_gid_type(context: *mut ibv_context, port: u8, index: c_uint, kind: *mut c_int)
            -> c_int = own(devices::gid_type);
        fn ibv_wr_opcode_str(opcode: c_int) -> *const c_char = own(names::wr_opcode);
    }
}
