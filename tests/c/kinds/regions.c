/* Registration: access rules, other base addresses, re-registration and null regions. */
#include "peer.h"
#include "process.h"

CASE(remote_write_or_atomic_needs_local_write)
{
	setup();
	NOT_MADE(ibv_reg_mr(pd, pages(64, 0), 64, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	NOT_MADE(ibv_reg_mr(pd, pages(64, 0), 64, IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
	MADE(ibv_reg_mr(pd, pages(64, 0), 64, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING));
}

CASE(memory_must_exist_and_allow_the_access)
{
	setup();
	uint8_t *mem = pages(3 * PAGE, 0);
	OK(mprotect(mem, PAGE, PROT_READ));
	OK(munmap(mem + 2 * PAGE, PAGE));
	NOT_MADE(ibv_reg_mr(pd, mem + PAGE, PAGE + 1, 0), EFAULT);
	NOT_MADE(ibv_reg_mr(pd, NULL, PAGE, 0), EFAULT);
	NOT_MADE(ibv_reg_mr(pd, mem, PAGE, IBV_ACCESS_LOCAL_WRITE), EFAULT);
	NOT_MADE(ibv_reg_mr(pd, mem, SIZE_MAX, 0), 0);
	MADE(ibv_reg_mr(pd, mem, PAGE, IBV_ACCESS_REMOTE_READ));
}

static long kib_taken(void)
{
	return status_of("VmRSS:") + status_of("VmPTE:");
}

static void check_takes_no_memory(void)
{
	setup_soft0();
	struct link l = new_link();
	/* The smaller size comes first, so that a failure does not exhaust the machine. */
	for (size_t len = 64 << 20; len <= 64UL << 30; len <<= 10) {
		for (int flags = MAP_SHARED; flags <= MAP_PRIVATE; flags++) {
			uint8_t *mem = sparse(NULL, len, flags);
			long before = kib_taken();
			struct ibv_mr *mr = MADE(ibv_reg_mr(pd, mem, len, FULL));
			MADE(ibv_reg_mr(pd, mem, len, IBV_ACCESS_REMOTE_READ));
			long taken = kib_taken() - before;
			CHECK(taken < 8 << 10, "registering %zu bytes took %ld KiB", len, taken);
			DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, len / 2));
			CHECK(all_are(mem + len / 2, 64, 1), "the write did not land");
		}
	}
}

CASE(registering_takes_no_memory)
{
	check_takes_no_memory();
}

CASE(registering_takes_no_memory_on_an_old_kernel)
{
	use_old_kernel();
	check_takes_no_memory();
}

static void check_finds_bad_pages(void)
{
	setup_soft0();
	/* The last two rounds have so many mappings that an old kernel's list is slow to read. */
	const size_t counts[] = { 8, 1 << 18, 8, 1 << 18 };
	for (size_t i = 0; i < COUNT(counts); i++) {
		size_t len = counts[i] * PAGE;
		uint8_t *first = sparse(NULL, len + 2000 * PAGE, MAP_PRIVATE), *mem = first + 2000 * PAGE, *bad = mem + len / 8 * 3;
		for (int page = 0; i >= 2 && page < 2000; page += 2)
			OK(mprotect(first + page * PAGE, PAGE, PROT_NONE));
		OK(mprotect(bad, PAGE, PROT_READ));
		NOT_MADE(ibv_reg_mr(pd, mem, len, IBV_ACCESS_LOCAL_WRITE), EFAULT);
		OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, mem, len, IBV_ACCESS_REMOTE_READ))));
		OK(mprotect(bad, PAGE, PROT_NONE));
		NOT_MADE(ibv_reg_mr(pd, mem, len, 0), EFAULT);
		OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, mem, bad - mem, FULL))));
		OK(munmap(bad, PAGE));
		NOT_MADE(ibv_reg_mr(pd, mem, len, 0), EFAULT);
	}
	int file = memfd_create("short", 0);
	OK(ftruncate(file, 2 * PAGE));
	void *mem = mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	NOT_MADE(ibv_reg_mr(pd, mem, 2 * PAGE + 1, FULL), EFAULT);
	MADE(ibv_reg_mr(pd, mem, 2 * PAGE, FULL));
}

CASE(one_bad_page_anywhere_is_refused)
{
	check_finds_bad_pages();
}

CASE(one_bad_page_anywhere_is_refused_on_an_old_kernel)
{
	use_old_kernel();
	check_finds_bad_pages();
}

CASE(a_revoked_key_does_not_come_back)
{
	enum { ROUNDS = 60000 };
	static uint8_t is_used[1 << 24];
	setup_soft0();
	uint8_t *mem = pages(64, 0);
	MADE(ibv_reg_mr(pd, mem, 64, 0));
	for (int round = 0; round < ROUNDS; round++) {
		/* A window can take any key that differs in its last 8 bits. */
		struct ibv_mw *mw = round % 3 ? NULL : MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_2));
		struct ibv_mr *mr = mw ? NULL : MADE(ibv_reg_mr(pd, mem, 64, FULL));
		CHECK(!is_used[(mw ? mw->rkey : mr->rkey) >> 8]++, "a key came back in round %d", round);
		OK(mw ? ibv_dealloc_mw(mw) : ibv_dereg_mr(mr));
	}
}

CASE(a_read_needs_the_right_on_both_sides, RC, XRC)
{
	setup();
	struct link remote = new_link(), local = new_link();
	struct ibv_sge read_only = whole(new_mr(64, 0, 0));
	GIVES(remote, request(IBV_WR_RDMA_READ, bytes(64, 0), new_mr(64, 1, FULL & ~IBV_ACCESS_REMOTE_READ), 0), IBV_WC_REM_ACCESS_ERR);
	GIVES(local, request(IBV_WR_RDMA_READ, &read_only, new_mr(64, 1, FULL), 0), IBV_WC_LOC_PROT_ERR);
	CHECK(all_are(at(&read_only), 64, 0), "read-only memory was written");
}

CASE(overlapping_regions_are_independent)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *outer = new_mr(PAGE, 0, FULL), *inner = MADE(ibv_reg_mr(pd, outer->addr + 100, 64, FULL));
	OK(ibv_dereg_mr(outer));
	DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), inner, 0));
	CHECK(all_are(inner->addr, 64, 1), "the write did not land");
}

/* Both keys of `mr`, which covers the page at `mem`, must count from `base`. */
static void check_based_at(struct ibv_mr *mr, uint8_t *mem, uint64_t base)
{
	struct link l = new_link();
	DONE(l, write_to(base + 64, mr->rkey, 64, 1));
	OK(receive(l, 0, (struct ibv_sge){ base + PAGE - 64, 64, mr->lkey }));
	DONE(l, message(&(struct ibv_sge){ base + 64, 64, mr->lkey }));
	EXPECT(l.bcq, IBV_WC_SUCCESS);
	CHECK(all_are(mem + 64, 64, 1) && all_are(mem + PAGE - 64, 64, 1) && all_are(mem, 64, 0), "wrong bytes");
	GIVES(l, write_to((uintptr_t)mem, mr->rkey, 64, 2), IBV_WC_REM_ACCESS_ERR);
}

CASE(an_iova_replaces_the_address)
{
	setup();
	const uint64_t bases[] = { 0, 0x10000, 0xffff800000000000 };
	for (size_t i = 0; i < COUNT(bases); i++) {
		uint8_t *mem = pages(PAGE, 0);
		check_based_at(MADE(ibv_reg_mr_iova(pd, mem, PAGE, bases[i], FULL)), mem, bases[i]);
	}
}

CASE(a_zero_based_region_counts_from_zero)
{
	setup();
	uint8_t *mem = pages(PAGE, 0);
	check_based_at(MADE(ibv_reg_mr(pd, mem, PAGE, FULL | IBV_ACCESS_ZERO_BASED)), mem, 0);
}

static void reregister(struct ibv_mr *mr, int change, struct ibv_pd *domain, void *addr, size_t len, int access)
{
	int err = ibv_rereg_mr(mr, change, domain, addr, len, access);
	NEED(!err || errno != EOPNOTSUPP, "re-registration");
	OK(err);
}

CASE(reregistering_moves_a_region_for_another_process)
{
	split();
	setup();
	struct link l = crossed_link();
	struct ibv_mr *mr = new_mr(64, 0, FULL);
	uint8_t *old = mr->addr, *fresh = pages(128, 0);
	uint64_t their_old = swap((uintptr_t)old);
	DONE(l, write_to(their_old, swap(mr->rkey), 64, 1)); /* lets a device cache the key */
	meet();
	reregister(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, fresh, 128, 0);
	uint64_t addr = swap((uintptr_t)fresh), rkey = swap(mr->rkey);
	DONE(l, write_to(addr, rkey, 128, 2));
	GIVES(l, write_to(their_old, rkey, 64, 3), IBV_WC_REM_ACCESS_ERR);
	meet();
	CHECK(all_are(old, 64, 1) && all_are(fresh, 128, 2), "wrong bytes");
	join();
}

CASE(reregistering_grants_and_revokes_access)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *mr = new_mr(64, 0, 0);
	reregister(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL);
	DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0));
	reregister(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ);
	GIVES(l, request(IBV_WR_RDMA_WRITE, bytes(64, 2), mr, 0), IBV_WC_REM_ACCESS_ERR);
}

CASE(reregistering_moves_a_region_to_another_domain)
{
	setup();
	struct ibv_pd *first = MADE(ibv_alloc_pd(ctx)), *last = MADE(ibv_alloc_pd(ctx));
	struct ibv_mr *mr = MADE(ibv_reg_mr(first, pages(64, 0), 64, FULL));
	struct link l = new_link();
	reregister(mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0);
	OK(ibv_dealloc_pd(first));
	DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0));
	reregister(mr, IBV_REREG_MR_CHANGE_PD, last, NULL, 0, 0);
	CHECK(mr->pd == last, "the region names its old domain");
	DENIED(ibv_dealloc_pd(last));
	GIVES(l, request(IBV_WR_RDMA_WRITE, bytes(64, 2), mr, 0), IBV_WC_REM_ACCESS_ERR);
}

CASE(bad_input_to_reregistration_leaves_the_region_valid)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *mr = new_mr(64, 0, FULL);
	SAME(ibv_rereg_mr(mr, 1 << 10, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
	SAME(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, NULL, 0, 0), IBV_REREG_MR_ERR_INPUT);
	DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0));
	CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE), "bad access was taken");
	OK(ibv_dereg_mr(mr));
}

CASE(a_null_region_gives_zeros_and_swallows_bytes, RC, UC, UD)
{
	setup();
	caps.max_recv_sge = 2;
	struct ibv_mr *null = OFFERED(ibv_alloc_null_mr(pd), "null regions");
	struct link l = new_link();
	uint8_t *untouched = pages(PAGE, 9);
	struct ibv_sge *dst = bytes(header() + 64, 1);
	OK(receive(l, 0, *dst));
	DONE(l, message(&(struct ibv_sge){ (uintptr_t)untouched, 64, null->lkey }));
	check_received(l, dst, 0);

	struct ibv_sge parts[] = { { (uintptr_t)untouched, header() + 32, null->lkey }, *bytes(32, 0) };
	struct ibv_recv_wr *bad, wr = { .sg_list = parts, .num_sge = 2 };
	OK(receive_list(l, &wr, &bad));
	DONE(l, message(bytes(64, 2)));
	SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, header() + 64);
	CHECK(all_are(untouched, PAGE, 9) && all_are(at(&parts[1]), 32, 2), "wrong bytes");
	OK(ibv_dereg_mr(null));
}

CASE(a_null_region_serves_long_one_sided_requests_but_has_no_rkey)
{
	enum { SIZE = 3 << 20 };
	setup();
	struct ibv_mr *null = OFFERED(ibv_alloc_null_mr(pd), "null regions"), *mr = new_mr(SIZE, 1, FULL);
	struct link l = new_link();
	struct ibv_sge nowhere = { 0, SIZE, null->lkey };
	DONE(l, request(IBV_WR_RDMA_READ, &nowhere, mr, 0));
	DONE(l, request(IBV_WR_RDMA_WRITE, &nowhere, mr, 0));
	CHECK(all_are(mr->addr, SIZE, 0), "the write did not carry zeros");
	GIVES(l, write_to((uintptr_t)mr->addr, null->lkey, 64, 2), IBV_WC_REM_ACCESS_ERR);
	CHECK(ibv_rereg_mr(null, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL), "a null region was re-registered");
}

/* Long messages are fetched by the kernel, which knows nothing of null regions. */
CASE(a_long_message_never_touches_the_addresses_named_with_a_null_region)
{
	enum { SIZE = 1 << 20 };
	split();
	setup();
	struct ibv_mr *null = OFFERED(ibv_alloc_null_mr(pd), "null regions");
	struct link l = crossed_link();
	struct ibv_sge *real = bytes(SIZE, 1), nowhere = { (uintptr_t)pages(SIZE, 9), SIZE, null->lkey };
	for (int i = 0; i < 8; i++) {
		if (child) {
			DONE(l, message(i % 2 ? real : &nowhere));
		} else {
			OK(receive(l, 0, i % 2 ? nowhere : *real));
			SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, SIZE);
			CHECK(all_are(at(real), SIZE, 0) && all_are(at(&nowhere), SIZE, 9), "wrong bytes");
		}
	}
	meet();
	join();
}

/* A card pins the pages, and would carry on. */
CASE(protected_memory_gives_a_protection_error)
{
	NEED(!getenv("ANYVERBS_SERVED") && !is_over_udp(), "a route on which the kernel copies");
	split();
	setup_soft0();
	for (int i = 0; i < 4; i++) {
		int reads = i & 1, remote = i & 2;
		struct link l = crossed_link();
		struct ibv_mr *mr = new_mr(64 * PAGE, 0, FULL);
		struct ibv_sge sge = whole(mr);
		uint64_t addr = swap(sge.addr), rkey = swap(mr->rkey);
		if (child ? !remote : remote)
			OK(mprotect(mr->addr + 63 * PAGE, PAGE, PROT_NONE));
		meet();
		if (child)
			GIVES(l, one_sided(reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, &sge, addr, rkey),
			      remote ? IBV_WC_REM_ACCESS_ERR : IBV_WC_LOC_PROT_ERR);
		meet();
	}
	join();
}
