/* Regions that are registered by descriptor. A card takes only a dma-buf, and soft0 any file. */
#include "peer.h"
#include <dirent.h>
#include <sys/stat.h>

#define LONG (700 * 1024 + 13)

enum kind { SEALED, UNSEALED, ON_DISK, KINDS };

static int new_file(enum kind kind, size_t size)
{
	int fd = kind == ON_DISK ? fileno(MADE(tmpfile())) : memfd_create("registered", MFD_ALLOW_SEALING);
	OK(ftruncate(fd, size));
	if (kind == SEALED)
		OK(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
	return fd;
}

static uint8_t *view(int fd, size_t size)
{
	uint8_t *mem = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CHECK(mem != MAP_FAILED, "mmap: %s", strerror(errno));
	return mem;
}

/* Whether this process maps a memfd of new_file()'s. */
static int maps_a_file(void)
{
	char line[512];
	int found = 0;
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	while (fgets(line, sizeof line, maps))
		found |= !!strstr(line, "memfd:registered");
	fclose(maps);
	return found;
}

static int descriptors(void)
{
	int count = 0;
	DIR *folder = MADE(opendir("/proc/self/fd"));
	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

CASE(a_file_serves_another_process_after_its_descriptor_is_closed)
{
	split();
	setup_soft0();
	struct link l = crossed_link();
	for (enum kind kind = 0; kind < KINDS; kind++) {
		const uint64_t offset = PAGE + 8, iova = 0x5000008;
		int fd = new_file(kind, offset + 8 + LONG + 1);
		uint8_t *mem = view(fd, offset + 8 + LONG + 1) + offset;
		struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(pd, offset, 8 + LONG, iova, fd, FULL));
		close(fd);
		uint32_t rkey = swap(mr->rkey);
		DONE(l, write_to(iova + 8, rkey, LONG, 3));
		DONE(l, one_sided(IBV_WR_ATOMIC_FETCH_AND_ADD, bytes(8, 0), iova, rkey));
		struct ibv_sge *back = bytes(LONG, 0);
		DONE(l, one_sided(IBV_WR_RDMA_READ, back, iova + 8, rkey));
		meet();
		CHECK(all_are(at(back), LONG, 3), "kind %d was read wrongly", kind);
		CHECK(*(uint64_t *)mem == 1 && all_are(mem + 8, LONG, 3) && !mem[-1] && !mem[8 + LONG],
		      "kind %d has wrong bytes", kind);
		OK(ibv_dereg_mr(mr));
	}
	join();
}

CASE(a_file_sends_and_receives, RC, UC, UD, XRC)
{
	setup_soft0();
	struct link l = new_link();
	for (enum kind kind = 0; kind < KINDS; kind++) {
		uint32_t len = is_reliable() ? LONG : 1000, size = 2 * len + header();
		int fd = new_file(kind, size);
		uint8_t *mem = memset(view(fd, size), 9, len);
		struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(pd, 0, size, 0, fd, IBV_ACCESS_LOCAL_WRITE));
		OK(receive(l, 0, (struct ibv_sge){ len, len + header(), mr->lkey }));
		DONE(l, message(&(struct ibv_sge){ 0, len, mr->lkey }));
		SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, len + header());
		CHECK(all_are(mem + len + header(), len, 9), "kind %d has wrong bytes", kind);
	}
}

CASE(a_list_mixes_a_file_with_ordinary_memory)
{
	caps.max_send_sge = caps.max_recv_sge = 3;
	setup_soft0();
	struct link l = new_link();
	int fd = new_file(UNSEALED, 3 * LONG);
	uint8_t *mem = memset(view(fd, 3 * LONG), 2, LONG);
	uint32_t key = MADE(ibv_reg_dmabuf_mr(pd, 0, 3 * LONG, 0, fd, IBV_ACCESS_LOCAL_WRITE))->lkey;
	struct ibv_sge from[] = { *bytes(100, 1), { 0, LONG, key }, *bytes(100, 3) };
	/* The first entry ends inside the file's bytes, and the last is left partly empty. */
	struct ibv_sge into[] = { { LONG, LONG, key }, *bytes(150, 0), { 2 * LONG, LONG, key } };
	struct ibv_recv_wr *bad, wr = { .sg_list = into, .num_sge = 3 };
	OK(receive_list(l, &wr, &bad));
	struct ibv_send_wr send = message(from);
	send.num_sge = 3;
	DONE(l, send);
	SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, LONG + 200);
	CHECK(all_are(mem + LONG, 100, 1) && all_are(mem + LONG + 100, LONG - 100, 2), "the first entry is wrong");
	CHECK(all_are(at(&into[1]), 100, 2) && all_are(at(&into[1]) + 100, 50, 3), "the second entry is wrong");
	CHECK(all_are(mem + 2 * LONG, 50, 3) && all_are(mem + 2 * LONG + 50, LONG - 50, 0), "the third entry is wrong");
}

CASE(a_file_that_shrinks_fails_requests_and_crashes_nobody)
{
	split();
	setup_soft0();
	enum ibv_wr_opcode ops[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	int fd = new_file(UNSEALED, 2 * PAGE);
	struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(pd, 0, 2 * PAGE, 0, fd, FULL));
	OK(ftruncate(fd, PAGE));
	uint32_t rkey = swap(mr->rkey);
	for (size_t i = 0; i < COUNT(ops); i++) {
		struct link l = crossed_link();
		meet();
		DONE(l, one_sided(ops[i], bytes(8, 0), PAGE - 8, rkey));
		GIVES(l, one_sided(ops[i], bytes(8, 0), PAGE, rkey), IBV_WC_REM_ACCESS_ERR);
		meet();
	}
	struct link l = new_link();
	expect_message(l, 0);
	GIVES(l, message(&(struct ibv_sge){ PAGE, 64, mr->lkey }), IBV_WC_LOC_PROT_ERR);
	struct stat now;
	OK(fstat(fd, &now));
	SAME(now.st_size, PAGE);
	join();
}

CASE(a_peer_lets_go_of_a_file_that_is_deregistered)
{
	int owns = split();
	setup_soft0();
	struct link l = crossed_link();
	struct ibv_mr *mr = owns ? MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, new_file(SEALED, PAGE), FULL)) : NULL;
	uint32_t rkey = swap(owns ? mr->rkey : 0);
	if (!owns) {
		DONE(l, write_to(0, rkey, 64, 1));
		SAME(maps_a_file(), !is_over_udp() && strcmp(getenv("ANYVERBS_SERVED") ?: "", "1"));
	}
	meet();
	if (owns)
		OK(ibv_dereg_mr(mr));
	for (long long end = now_ms() + WAIT_MS; maps_a_file(); usleep(500))
		CHECK(now_ms() < end, "the file is still mapped");
	/* A peer that never mapped the file has not waited for the deregistration. */
	meet();
	if (!owns)
		GIVES(l, write_to(0, rkey, 64, 1), IBV_WC_REM_ACCESS_ERR);
	meet();
	join();
}

CASE(a_window_opens_part_of_a_file)
{
	setup_soft0();
	for (enum kind kind = 0; kind < KINDS; kind++) {
		struct link l = new_link();
		int fd = new_file(kind, 2 * PAGE);
		uint8_t *mem = view(fd, 2 * PAGE) + PAGE;
		int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND;
		struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(pd, PAGE, PAGE, PAGE, fd, access));
		struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
		OK(ibv_bind_mw(l.b, mw, &(struct ibv_mw_bind){ .send_flags = IBV_SEND_SIGNALED,
			.bind_info = { mr, PAGE + 100, 64, IBV_ACCESS_REMOTE_WRITE } }));
		EXPECT(l.bcq, IBV_WC_SUCCESS);
		DONE(l, write_to(PAGE + 100, mw->rkey, 64, 5));
		CHECK(all_are(mem + 100, 64, 5) && !mem[99] && !mem[164], "kind %d has wrong bytes", kind);
	}
}

CASE(a_read_only_file_is_registered_only_for_reading)
{
	setup_soft0();
	struct link l = new_link();
	int fd = new_file(SEALED, PAGE);
	SAME(write(fd, "fixed", 5), 5);
	OK(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE));
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, fd, FULL), EPERM);
	struct ibv_mr *mr = MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, fd, IBV_ACCESS_REMOTE_READ));
	struct ibv_sge *back = bytes(5, 0);
	DONE(l, one_sided(IBV_WR_RDMA_READ, back, 0, mr->rkey));
	CHECK(!memcmp(at(back), "fixed", 5), "wrong bytes");
}

CASE(a_bad_descriptor_or_range_is_refused_and_leaks_nothing)
{
	setup_soft0();
	int ends[2], fd = new_file(SEALED, PAGE);
	OK(pipe(ends));
	int before = descriptors(), closed = dup(fd);
	close(closed);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, 0, 0, -1, 0), EBADF);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, closed, FULL), EBADF);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, ends[0], 0), EINVAL);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, ctx->async_fd, FULL), EINVAL);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, 0, 0, fd, FULL), EINVAL);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 1, PAGE, 1, fd, FULL), EINVAL);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, UINT64_MAX, 2, 0, fd, FULL), EINVAL);
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, fd, IBV_ACCESS_REMOTE_WRITE), EINVAL);
	OK(ibv_dereg_mr(MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, fd, FULL))));
	SAME(descriptors(), before);
	CHECK(!maps_a_file(), "the file is still mapped");
}

CASE(many_regions_in_one_file_take_one_descriptor)
{
	setup_soft0();
	int fd = new_file(SEALED, 100 * PAGE), before = descriptors();
	for (int i = 0; i < 100; i++)
		MADE(ibv_reg_dmabuf_mr(pd, i * PAGE, PAGE, 0, fd, FULL));
	SAME(descriptors(), before + 1);
}
