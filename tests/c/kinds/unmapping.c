/* Memory that is freed while registered. A card pins the old pages, and soft0 makes the region dead. */
#include "peer.h"
#include "process.h"
#include <dirent.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/resource.h>

#define LONG (1 << 20)

static int open_userfaultfd(uint64_t features)
{
	int fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
	struct uffdio_api api = { .api = UFFD_API, .features = features };
	NEED(fd >= 0 && !ioctl(fd, UFFDIO_API, &api) && (api.features & UFFD_FEATURE_PAGEFAULT_FLAG_WP), "userfaultfd");
	return fd;
}

static void setup_watching(void)
{
	close(open_userfaultfd(0));
	setup_soft0();
}

enum way { MUNMAP, FREE, BRK, MOVE, SHRINK, MAP_OVER, LAST_PAGE, WAYS };

static struct ibv_mr *region_to_unmap(enum way way)
{
	mallopt(M_MMAP_THRESHOLD, LONG);
	uint8_t *mem;
	if (way == BRK) {
		CHECK(sbrk(PAGE - (uintptr_t)sbrk(0) % PAGE) != (void *)-1, "sbrk failed");
		mem = sbrk(LONG);
	} else {
		mem = way == FREE ? MADE(malloc(LONG)) : pages(LONG, 0);
	}
	return MADE(ibv_reg_mr(pd, mem, LONG, FULL | IBV_ACCESS_MW_BIND));
}

/* Takes away all or some of a region's memory, and then fills all of its addresses with 9. */
static void replace(struct ibv_mr *mr, enum way way)
{
	uint8_t *mem = mr->addr, *first = mem - (uintptr_t)mem % PAGE;
	switch (way) {
	case MUNMAP: OK(munmap(mem, LONG)); break;
	case FREE: free(mr->addr); break;
	case BRK:
		CHECK(sbrk(0) == mem + LONG, "the heap has grown");
		OK(brk(mem));
		OK(brk(mem + LONG));
		break;
	case MOVE: CHECK(mremap(mem, LONG, LONG, MREMAP_MAYMOVE | MREMAP_FIXED, pages(LONG, 0)) != MAP_FAILED, "mremap failed"); break;
	case SHRINK: CHECK(mremap(mem, LONG, PAGE, 0) == mem, "mremap failed"); break;
	case LAST_PAGE: OK(munmap(mem + LONG - PAGE, PAGE)); break;
	default: sparse(mem, LONG, MAP_PRIVATE | MAP_FIXED);
	}
	for (uint8_t *page = first; page < mem + LONG; page += PAGE)
		if (msync(page, PAGE, MS_ASYNC))
			sparse(page, PAGE, MAP_PRIVATE | MAP_FIXED_NOREPLACE);
	memset(mem, 9, LONG);
}

static void check_stale_keys_reach_nothing(void)
{
	const enum ibv_wr_opcode ops[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD };
	split();
	setup_watching();
	for (int i = 0; i < WAYS * 3; i++) {
		struct link l = crossed_link();
		struct ibv_sge *word = bytes(8, 1);
		struct ibv_mr *mr = region_to_unmap(i / 3);
		uint64_t addr = swap((uintptr_t)mr->addr), rkey = swap(mr->rkey);
		if (child) /* lets the device cache the key */
			DONE(l, one_sided(ops[i % 3], word, addr, rkey));
		meet();
		if (!child)
			replace(mr, i / 3);
		meet();
		if (child)
			GIVES(l, one_sided(ops[i % 3], word, addr, rkey), IBV_WC_REM_ACCESS_ERR);
		meet();
		CHECK(child ? *at(word) != 9 : all_are(mr->addr, LONG, 9), "round %d reached the new memory", i);
		OK(ibv_dereg_mr(mr));
	}
	join();
}

CASE(a_stale_key_does_not_reach_what_is_mapped_next)
{
	check_stale_keys_reach_nothing();
}

CASE(a_stale_key_reaches_nothing_on_an_old_kernel)
{
	use_old_kernel();
	check_stale_keys_reach_nothing();
}

CASE(a_late_message_fails_its_receive, RC, UC, UD, XRC)
{
	setup_watching();
	const uint32_t lengths[] = { 8, 1000, is_reliable() ? LONG : 64 };
	for (size_t i = 0; i < COUNT(lengths); i++) {
		struct link l = new_link();
		struct ibv_sge *source = bytes(lengths[i], 1);
		struct ibv_mr *mr = region_to_unmap(MUNMAP);
		OK(receive(l, 0, whole(mr)));
		OK(receive(l, 0, whole(mr)));
		DONE(l, message(source));
		EXPECT(l.bcq, IBV_WC_SUCCESS);
		replace(mr, MUNMAP);
		OK(post_on(l, message(source)));
		EXPECT(l.bcq, IBV_WC_LOC_PROT_ERR);
		CHECK(all_are(mr->addr, LONG, 9), "the message landed");
		OK(ibv_dereg_mr(mr));
	}
}

CASE(a_request_cannot_use_a_dead_local_region)
{
	const struct { enum ibv_wr_opcode op; uint32_t len; } uses[] = {
		{ IBV_WR_SEND, 8 }, { IBV_WR_SEND, 4000 }, { IBV_WR_SEND, LONG }, { IBV_WR_RDMA_WRITE, 8 },
		{ IBV_WR_RDMA_WRITE, LONG }, { IBV_WR_RDMA_READ, 8 }, { IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
	};
	setup_watching();
	for (size_t i = 0; i < COUNT(uses); i++) {
		struct link l = new_link();
		struct ibv_mr *mr = region_to_unmap(MUNMAP), *target = new_mr(LONG, 0, FULL);
		struct ibv_sge local = span(mr, 0, uses[i].len);
		struct ibv_send_wr wr = request(uses[i].op, &local, target, 0);
		OK(receive(l, 0, whole(target)));
		OK(receive(l, 0, whole(target)));
		DONE(l, wr);
		replace(mr, MUNMAP);
		GIVES(l, wr, IBV_WC_LOC_PROT_ERR);
		CHECK(all_are(mr->addr, LONG, 9) && !memchr(target->addr, 9, LONG), "request %zu used the new memory", i);
	}
}

/* The kernel's copy is checked before it is made, and the unmapping comes in between. */
CASE(a_peer_that_keeps_writing_is_stopped_before_the_unmapping_returns)
{
	NEED(!getenv("ANYVERBS_SERVED") && !is_over_udp(), "a route on which the kernel copies");
	split();
	setup_watching();
	for (int round = 0; round < 30; round++) {
		struct link l = crossed_link();
		struct ibv_mr *mr = region_to_unmap(MAP_OVER);
		struct ibv_send_wr wr = write_to(swap((uintptr_t)mr->addr), swap(mr->rkey), LONG, 1);
		if (child) {
			DONE(l, wr);
			meet();
			enum ibv_wc_status status;
			while (!(status = outcome(l, wr)))
				;
			SAME(status, IBV_WC_REM_ACCESS_ERR);
		} else {
			meet();
			usleep(round * 20);
			replace(mr, MAP_OVER);
		}
		meet();
		CHECK(child || all_are(mr->addr, LONG, 9), "a write landed late in round %d", round);
	}
	join();
}

CASE(a_stopped_writer_neither_holds_up_the_unmapping_nor_lands_later)
{
	NEED(!getenv("ANYVERBS_SERVED") && !is_over_udp(), "a route on which the kernel copies");
	split();
	setup_watching();
	for (int round = 0; round < 10; round++) {
		struct link l = crossed_link();
		struct ibv_mr *mr = region_to_unmap(MUNMAP);
		struct ibv_send_wr wr = write_to(swap((uintptr_t)mr->addr), swap(mr->rkey), LONG, 1);
		if (!child) {
			DONE(l, wr);
			meet();
			enum ibv_wc_status status;
			while (!(status = outcome(l, wr)))
				;
			SAME(status, IBV_WC_REM_ACCESS_ERR);
		} else {
			meet();
			usleep(round * 50);
			OK(kill(child, SIGSTOP));
			SAME(waitpid(child, NULL, WUNTRACED), child);
			replace(mr, MUNMAP);
			OK(kill(child, SIGCONT));
		}
		meet();
		CHECK(!child || all_are(mr->addr, LONG, 9), "a write landed late in round %d", round);
	}
	join();
}

/* The receiver fetches a long message from the sender's memory, once it has a receive. */
CASE(a_long_message_that_is_freed_before_it_is_fetched_fails)
{
	NEED(!getenv("ANYVERBS_SERVED") && !is_over_udp(), "a route on which the kernel copies");
	split();
	setup_watching();
	int log = memfd_create("log", 0), errors = dup(STDERR_FILENO);
	for (enum way way = 0; way < WAYS; way++) {
		struct link l = crossed_link();
		check_crosses(l);
		struct ibv_mr *mr = child ? region_to_unmap(way) : new_mr(LONG, 0, FULL);
		struct ibv_sge all = whole(mr);
		if (child) {
			OK(post_on(l, message(&all)));
			replace(mr, way);
			dup2(log, STDERR_FILENO);
		}
		meet();
		if (child) {
			struct ibv_wc wc;
			int count = wait_wc(l.acq, &wc, 30000);
			dup2(errors, STDERR_FILENO);
			CHECK(count && wc.status == IBV_WC_LOC_PROT_ERR, "the message did not fail in round %d", way);
		} else {
			OK(receive(l, 0, all));
		}
		meet();
		CHECK(child || !memchr(mr->addr, 9, LONG), "the new memory was sent in round %d", way);
	}
	char text[4096] = "";
	CHECK(pread(log, text, sizeof text - 1, 0) >= 0, "cannot read the log");
	CHECK(!child || getenv("ANYVERBS_QUIET") || strstr(text, "while it was registered"), "it said: %s", text);
	join();
}

static void *keep_unmapping(void *is_done)
{
	while (!__atomic_load_n((int *)is_done, __ATOMIC_RELAXED)) {
		struct ibv_mr *mr = new_mr(PAGE, 0, FULL);
		OK(munmap(mr->addr, PAGE));
		OK(ibv_dereg_mr(mr));
	}
	return NULL;
}

CASE(transfers_go_on_while_both_sides_unmap_other_memory)
{
	const enum ibv_wr_opcode ops[] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND };
	split();
	setup_watching();
	struct link l = crossed_link();
	struct ibv_mr *mr = new_mr(LONG, 0, FULL);
	struct ibv_sge *local = bytes(LONG, 0);
	uint64_t addr = swap((uintptr_t)mr->addr), rkey = swap(mr->rkey);
	int is_done = 0;
	pthread_t thread;
	OK(pthread_create(&thread, NULL, keep_unmapping, &is_done));
	for (int round = 1; round <= 30; round++) {
		enum ibv_wr_opcode op = ops[round % 3];
		memset(op == IBV_WR_RDMA_READ ? mr->addr : at(local), round, LONG);
		if (op == IBV_WR_SEND)
			OK(receive(l, 0, whole(mr)));
		meet();
		DONE(l, one_sided(op, local, addr, rkey));
		if (op == IBV_WR_SEND)
			EXPECT(l.bcq, IBV_WC_SUCCESS);
		meet();
		CHECK(all_are(mr->addr, LONG, round) && all_are(at(local), LONG, round), "round %d is incomplete", round);
	}
	__atomic_store_n(&is_done, 1, __ATOMIC_RELAXED);
	OK(pthread_join(thread, NULL));
	join();
}

static enum ibv_wc_status bind_window(struct link l, struct ibv_mw *mw, struct ibv_mr *mr)
{
	OK(ibv_bind_mw(l.a, mw, &(struct ibv_mw_bind){ 0, IBV_SEND_SIGNALED, { mr, (uintptr_t)mr->addr, 64, REMOTE } }));
	return NEXT(l.acq).status;
}

CASE(windows_die_with_their_region_and_it_cannot_be_revived_in_place)
{
	setup_watching();
	struct link l = new_link();
	struct ibv_mr *mr = region_to_unmap(LAST_PAGE);
	struct ibv_mw *mw = MADE(ibv_alloc_mw(pd, IBV_MW_TYPE_1));
	SAME(bind_window(l, mw, mr), IBV_WC_SUCCESS);
	DONE(l, write_to((uintptr_t)mr->addr, mw->rkey, 64, 1));
	replace(mr, LAST_PAGE);
	GIVES(l, write_to((uintptr_t)mr->addr, mw->rkey, 64, 1), IBV_WC_REM_ACCESS_ERR);
	SAME(bind_window(new_link(), mw, mr), IBV_WC_MW_BIND_ERR);
	OK(ibv_dealloc_mw(mw));
	SAME(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, FULL), IBV_REREG_MR_ERR_INPUT);
	CHECK(all_are(mr->addr, LONG, 9), "the new memory changed");
	OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, mr->addr, 64, 0));
	l = new_link();
	DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0));
	OK(ibv_dereg_mr(mr));
}

CASE(only_regions_on_the_unmapped_pages_die)
{
	setup_watching();
	uint8_t *mem = pages(3 * PAGE, 0);
	const struct { int start, len, dies; } parts[] = {
		{ 0, PAGE, 0 }, { 2 * PAGE, 1, 0 }, { PAGE - 1, 2, 1 }, { 2 * PAGE - 1, 1, 1 }, { 0, 3 * PAGE, 1 },
	};
	struct ibv_mr *mrs[COUNT(parts)];
	for (size_t i = 0; i < COUNT(parts); i++)
		mrs[i] = MADE(ibv_reg_mr(pd, mem + parts[i].start, parts[i].len, FULL));
	OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, mem, 3 * PAGE, FULL))));
	sparse(mem + PAGE, PAGE, MAP_PRIVATE | MAP_FIXED);
	for (size_t i = 0; i < COUNT(parts); i++)
		SAME(outcome(new_link(), request(IBV_WR_RDMA_WRITE, bytes(1, 1), mrs[i], 0)), parts[i].dies ? IBV_WC_REM_ACCESS_ERR : 0);
	/* The survivors are still watched. */
	sparse(mem, PAGE, MAP_PRIVATE | MAP_FIXED);
	SAME(outcome(new_link(), request(IBV_WR_RDMA_WRITE, bytes(1, 1), mrs[0], 0)), IBV_WC_REM_ACCESS_ERR);
}

CASE(one_line_says_why)
{
	NEED(!getenv("ANYVERBS_QUIET"), "the library's explanations");
	setup_watching();
	int log = memfd_create("log", 0);
	SAME(dup2(log, STDERR_FILENO), STDERR_FILENO);
	struct ibv_mr *mr = region_to_unmap(FREE);
	replace(mr, FREE);
	SAME(lseek(log, 0, SEEK_CUR), 0); /* registration caches do this all the time */
	for (int i = 0; i < 2; i++)
		SAME(outcome(new_link(), request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0)), IBV_WC_REM_ACCESS_ERR);
	char text[4096] = "", address[32];
	CHECK(pread(log, text, sizeof text - 1, 0) > 0, "nothing was said");
	sprintf(address, "%p", mr->addr);
	char *line = strstr(text, "while it was registered");
	CHECK(line && !strstr(line + 1, "while it was registered") && strstr(text, address), "it said: %s", text);
}

/* One thread's event names addresses that another has mapped and registered since. */
static void *churn(void *link)
{
	struct link l = *(struct link *)link;
	struct ibv_sge *source = bytes(8, 1);
	for (int round = 0; round < 300; round++) {
		struct ibv_mr *mr = new_mr(PAGE, 0, FULL);
		struct ibv_wc wc;
		OK(post_on(l, request(IBV_WR_RDMA_WRITE, source, mr, 0)));
		while (!ibv_poll_cq(l.acq, 1, &wc))
			sched_yield();
		SAME(wc.status, IBV_WC_SUCCESS);
		OK(munmap(mr->addr, PAGE));
		OK(ibv_dereg_mr(mr));
		/* This trims the heap, under malloc's lock. */
		void *block = MADE(malloc(100000));
		mr = MADE(ibv_reg_mr(pd, block, 100000, FULL));
		free(block);
		malloc_trim(0);
		OK(ibv_dereg_mr(mr));
	}
	return NULL;
}

CASE(threads_that_unmap_harm_no_other_region)
{
	mallopt(M_ARENA_MAX, 1);
	setup_watching();
	struct link links[4];
	pthread_t threads[COUNT(links)];
	for (size_t i = 0; i < COUNT(links); i++)
		links[i] = new_link();
	for (size_t i = 0; i < COUNT(links); i++)
		OK(pthread_create(&threads[i], NULL, churn, &links[i]));
	for (size_t i = 0; i < COUNT(links); i++)
		OK(pthread_join(threads[i], NULL));
}

/* Counts the mappings, and tells whether a userfaultfd has the one at `addr`. */
static int count_mappings(void *addr, int *is_watched)
{
	FILE *file = MADE(fopen(addr ? "/proc/self/smaps" : "/proc/self/maps", "r"));
	char line[512];
	int count = 0, is_inside = 0;
	for (void *start, *end; fgets(line, sizeof line, file);) {
		if (sscanf(line, "%p-%p ", &start, &end) == 2)
			count++, is_inside = start <= addr && addr < end;
		else if (is_inside && !strncmp(line, "VmFlags:", 8))
			*is_watched = !!strstr(line, " uw");
	}
	fclose(file);
	return count;
}

static int is_watched(void *addr)
{
	int answer = 0;
	count_mappings(addr, &answer);
	return answer;
}

/* A mapping that merges with no other. */
static uint8_t *apart(size_t len)
{
	uint8_t *mem = sparse(NULL, len + 2 * PAGE, MAP_PRIVATE);
	OK(mprotect(mem, PAGE, PROT_NONE));
	OK(mprotect(mem + PAGE + len, PAGE, PROT_NONE));
	return mem + PAGE;
}

CASE(memory_without_regions_stops_being_watched)
{
	setup_watching();
	uint8_t *small = apart(LONG), *large = apart(64 * LONG), *moved = apart(2 * LONG);
	struct ibv_mr *one = MADE(ibv_reg_mr(pd, small, 64, FULL)), *other = MADE(ibv_reg_mr(pd, small + 32, PAGE, FULL));
	OK(ibv_dereg_mr(one));
	CHECK(is_watched(small), "the other region is not watched");
	OK(ibv_dereg_mr(other));
	CHECK(!is_watched(small), "a small mapping is still watched");

	OK(ibv_dereg_mr(MADE(ibv_reg_mr(pd, large, 64, FULL))));
	OK(munmap(large + 63 * LONG, LONG));
	CHECK(!is_watched(large), "a large mapping is watched after its first event");

	MADE(ibv_reg_mr(pd, small, 64, FULL));
	CHECK(mremap(small, LONG, 2 * LONG, MREMAP_MAYMOVE | MREMAP_FIXED, moved) == moved, "mremap failed");
	CHECK(!is_watched(moved) && !is_watched(moved + LONG), "moved memory is still watched");
}

CASE(many_regions_take_few_mappings)
{
	enum { REGIONS = 100000 };
	setup_watching();
	long share = number_in("/proc/sys/vm/max_map_count", "") / 16;
	struct link l = new_link();
	uint8_t *mem = sparse(NULL, 2UL * REGIONS * PAGE, MAP_PRIVATE);
	int before = count_mappings(NULL, NULL);
	struct ibv_mr *mr;
	for (size_t i = 0; i < REGIONS; i++)
		mr = MADE(ibv_reg_mr(pd, mem + 2 * i * PAGE, PAGE, FULL));
	CHECK(count_mappings(NULL, NULL) < before + 50, "scattered regions split their mapping");

	/* Without the watch, these would merge. */
	before = count_mappings(NULL, NULL);
	for (long i = 0; i < 2 * share && i < 20000; i++)
		new_mr(PAGE, 0, FULL);
	int added = count_mappings(NULL, NULL) - before;
	CHECK(added < share + 50, "regions in fresh memory added %d mappings", added);
	sparse(mr->addr, PAGE, MAP_PRIVATE | MAP_FIXED);
	GIVES(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0), IBV_WC_REM_ACCESS_ERR);
}

/* Registration caches subscribe like this, and rely on registered pages being present. */
CASE(the_programs_own_userfaultfd_gets_its_pages_and_no_fault)
{
	int fd = open_userfaultfd(UFFD_FEATURE_SIGBUS);
	setup_soft0();
	for (int flags = MAP_SHARED; flags <= MAP_PRIVATE; flags++) {
		uint8_t *mem = sparse(NULL, 3 * LONG, flags);
		struct ibv_mr *ours = MADE(ibv_reg_mr(pd, mem, 64, FULL)), *theirs[2];
		for (int i = 0; i < 2; i++) { /* the second range takes in the first */
			theirs[i] = MADE(ibv_reg_mr(pd, mem + LONG, (i + 1) * LONG, FULL));
			struct uffdio_register range = { { (uintptr_t)mem + LONG, (i + 1) * LONG }, UFFDIO_REGISTER_MODE_MISSING, 0 };
			OK(ioctl(fd, UFFDIO_REGISTER, &range));
		}
		struct link l = new_link();
		DONE(l, request(IBV_WR_RDMA_WRITE, bytes(64, 1), theirs[1], LONG));
		memset(mem + LONG, 2, 2 * LONG);
		OK(ibv_dereg_mr(theirs[0]));
		OK(ibv_dereg_mr(theirs[1]));
		/* This finds the page present, if the range is still the program's. */
		struct uffdio_zeropage zero = { { (uintptr_t)mem + LONG, PAGE }, 0, 0 };
		CHECK(ioctl(fd, UFFDIO_ZEROPAGE, &zero) && errno == EEXIST, "the range was taken back: %s", strerror(errno));
		CHECK(flags == MAP_SHARED || is_watched(ours->addr), "the rest is no longer watched");
	}
}

static int count_userfaultfds(void)
{
	DIR *folder = MADE(opendir("/proc/self/fd"));
	int count = 0;
	for (struct dirent *entry; (entry = readdir(folder));) {
		char target[64] = "";
		count += readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "userfaultfd");
	}
	closedir(folder);
	return count;
}

CASE(the_watch_lasts_from_the_open_to_the_close_and_is_not_inherited)
{
	long threads = status_of("Threads:");
	for (int round = 0; round < 2; round++) {
		gid_index = -1, gid = (union ibv_gid){ 0 };
		setup_watching();
		SAME(count_userfaultfds(), 1);
		uint8_t *mem = new_mr(PAGE, 0, FULL)->addr;
		if (split()) {
			SAME(count_userfaultfds(), 0);
			OK(munmap(mem, PAGE));
		}
		join();
		OK(ibv_close_device(ctx));
		SAME(count_userfaultfds(), 0);
		OK(munmap(mem, PAGE));
		while (status_of("Threads:") != threads) /* a thread is counted until just after its join */
			usleep(1000);
	}
}

CASE(memory_is_not_left_unwatched_for_lack_of_descriptors)
{
	setup_watching();
	struct rlimit limit;
	OK(getrlimit(RLIMIT_NOFILE, &limit));
	uint8_t *mem = apart(PAGE);
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, limit.rlim_max }));
	struct ibv_mr *first = new_mr(PAGE, 0, FULL);
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, mem, PAGE, FULL));
	OK(munmap(first->addr, PAGE));
	sparse(mem, PAGE, MAP_PRIVATE | MAP_FIXED);
	OK(setrlimit(RLIMIT_NOFILE, &limit));
	SAME(outcome(new_link(), request(IBV_WR_RDMA_WRITE, bytes(64, 1), mr, 0)), IBV_WC_REM_ACCESS_ERR);
}

CASE(the_device_works_where_userfaultfd_is_refused)
{
	refuse(SYS_userfaultfd, 0, EPERM);
	setup_soft0();
	check_carries(new_link());
	struct ibv_mr *mr = new_mr(PAGE, 0, FULL);
	OK(munmap(mr->addr, PAGE));
	OK(ibv_dereg_mr(mr));
	SAME(count_userfaultfds(), 0);
}
