/* Buffers from ibv_alloc_buf, which only rdma-core 65's headers declare. */
#include "peer.h"

static struct ibv_buf *buf;

static uint8_t *new_buffer(size_t size)
{
	return OFFERED(ibv_alloc_buf(pd, size, &buf), "ibv_alloc_buf");
}

CASE(part_of_a_buffer_serves_another_process)
{
	split();
	setup();
	struct link l = crossed_link();
	uint8_t *mem = memset(new_buffer(3 * PAGE), 0, 3 * PAGE), *part = mem + PAGE + 8;
	SAME((uintptr_t)mem % PAGE, 0);
	struct ibv_mr *mr = MADE(ibv_reg_buf_mr(pd, buf, part, 64, FULL));
	uint64_t addr = swap((uintptr_t)part), rkey = swap(mr->rkey);
	DONE(l, write_to(addr + 8, rkey, 56, 1));
	DONE(l, one_sided(IBV_WR_ATOMIC_FETCH_AND_ADD, bytes(8, 0), addr, rkey));
	GIVES(l, write_to(addr + 1, rkey, 64, 2), IBV_WC_REM_ACCESS_ERR);
	meet();
	CHECK(*(uint64_t *)part == 1 && all_are(part + 8, 56, 1) && !part[-1] && !part[64], "wrong bytes");
	OK(ibv_dereg_mr(mr));
	ibv_free_buf(buf);
	join();
}

CASE(every_way_of_registering_takes_a_buffer)
{
	setup();
	struct link l = new_link();
	uint8_t *mem = new_buffer(64);
	struct ibv_mr_init_attr init = { .length = 64, .access = FULL, .addr = mem, .buf = buf,
		.comp_mask = IBV_REG_MR_MASK_BUF | IBV_REG_MR_MASK_ADDR };
	struct ibv_mr *mrs[] = { MADE(ibv_reg_mr(pd, mem, 64, FULL)), MADE(ibv_reg_mr_ex(pd, &init)) };
	for (int i = 0; i < 2; i++) {
		DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, i + 1), mrs[i], 0));
		CHECK(all_are(mem, 64, i + 1), "write %d did not land", i);
	}
	init.comp_mask |= IBV_REG_MR_MASK_FD;
	NOT_MADE(ibv_reg_mr_ex(pd, &init), EINVAL);
	init.comp_mask = IBV_REG_MR_MASK_BUF;
	NOT_MADE(ibv_reg_mr_ex(pd, &init), EINVAL);
}

CASE(the_extended_verb_takes_a_descriptor)
{
	setup_soft0();
	struct link l = new_link();
	int fd = memfd_create("registered", 0);
	OK(ftruncate(fd, 2 * PAGE));
	struct ibv_mr_init_attr init = { .length = 64, .access = FULL, .fd = fd, .fd_offset = PAGE, .iova = 8 * PAGE,
		.comp_mask = IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA };
	DONE(l, write_to(8 * PAGE, MADE(ibv_reg_mr_ex(pd, &init))->rkey, 64, 4));
	uint8_t landed[64];
	SAME(pread(fd, landed, 64, PAGE), 64);
	CHECK(all_are(landed, 64, 4), "the write did not land");
	init.comp_mask ^= IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_ADDR;
	NOT_MADE(ibv_reg_mr_ex(pd, &init), EINVAL);
}

CASE(a_region_must_lie_in_its_buffer_and_domain)
{
	setup();
	uint8_t *mem = new_buffer(PAGE);
	NOT_MADE(ibv_reg_buf_mr(pd, buf, mem + 1, PAGE, FULL), EINVAL);
	NOT_MADE(ibv_reg_buf_mr(pd, buf, pages(64, 0), 64, FULL), EINVAL);
	struct ibv_pd *other = MADE(ibv_alloc_pd(ctx));
	NOT_MADE(ibv_reg_buf_mr(other, buf, mem, PAGE, FULL), EINVAL);
	NOT_MADE(ibv_alloc_buf(pd, SIZE_MAX, &buf), 0);
}

CASE(an_ordinary_buffer_has_no_dmabuf)
{
	setup();
	new_buffer(PAGE);
	SAME(ibv_export_buf_dmabuf_fd(buf), -1);
	SAME(errno, ENODATA);
}

CASE(a_child_that_frees_a_buffer_leaves_the_parents_bytes)
{
	setup();
	uint8_t *mem = memset(new_buffer(PAGE), 7, PAGE);
	if (split())
		ibv_free_buf(buf);
	join();
	CHECK(all_are(mem, PAGE, 7), "the bytes are gone");
}

CASE(a_buffer_outlives_its_context_and_no_stopped_writer_reaches_it)
{
	enum { SIZE = 8 << 20 };
	split();
	setup();
	give_up_soon();
	struct link l = crossed_link();
	uint8_t *mem = memset(new_buffer(SIZE), !child, SIZE);
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, mem, SIZE, FULL));
	uint64_t addr = swap((uintptr_t)mem), rkey = swap(mr->rkey);
	struct ibv_sge all = whole(mr);
	if (!child) {
		while (outcome(l, one_sided(IBV_WR_RDMA_WRITE, &all, addr, rkey)) == IBV_WC_SUCCESS)
			;
		join();
	}
	CHECK(become(mem + SIZE - 1, 1, 1), "no write landed");
	OK(kill(child, SIGSTOP));
	SAME(waitpid(child, NULL, WUNTRACED), child);
	OK(ibv_close_device(ctx));
	memset(mem, 2, SIZE);
	OK(kill(child, SIGCONT));
	join();
	CHECK(all_are(mem, SIZE, 2), "bytes landed after the close");
	ibv_free_buf(buf);
}
