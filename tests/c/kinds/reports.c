/* The counters that are printed however a process ends, and probes that print nothing. */
#include "peer.h"
#include "stderr.h"
#include <sys/resource.h>

static volatile sig_atomic_t has_handled;
static void (*earlier_handler)(int);

/* Has a child send one message and call `end`. Returns its status, once its table has been checked. */
static int status_after(void (*end)(struct link))
{
	int status, tables = has_said("the queue pairs of"), rows = has_said(" 64  ");
	pid_t pid = fork();
	if (!pid) {
		OK(setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 }));
		signal(SIGINT, SIG_DFL);
		setenv("ANYVERBS_STATS", "1", 1);
		gid_index = -1, gid = (union ibv_gid){ 0 };
		setup();
		struct link l = new_link();
		check_carries(l);
		end(l);
		LEAVE(1, "the child has not ended");
	}
	SAME(waitpid(pid, &status, 0), pid);
	SAME(has_said("the queue pairs of"), tables + 1);
	SAME(has_said(" 64  "), rows + 2);
	return status;
}

static void interrupt(struct link l) { (void)l, raise(SIGINT), sleep(9); }
static void give_up(struct link l) { (void)l, abort(); }
static void skip_handlers(struct link l) { (void)l, _exit(3); }
static void close_first(struct link l) { (void)l, ibv_close_device(ctx), raise(SIGTERM), sleep(9); }

/* The signal often comes while this thread holds the queue pair's lock. */
static void terminate_in_a_verb(struct link l)
{
	timer_t timer;
	OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){ .sigev_signo = SIGTERM }, &timer));
	OK(timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = 5000000 }, NULL));
	for (;;)
		state_of(l.a);
}

static void die_by_default(int number) { signal(number, SIG_DFL), raise(number); }
static void handle_and_die(struct link l) { (void)l, signal(SIGTERM, die_by_default), raise(SIGTERM), sleep(9); }

static void pass_on(int number) { earlier_handler(number), has_handled = 1; }

static void handle_and_live(struct link l)
{
	(void)l;
	earlier_handler = signal(SIGTERM, pass_on);
	raise(SIGTERM);
	exit(has_handled ? 0 : 1);
}

CASE(counters_are_printed_once_however_the_process_ends)
{
	setup_soft0();
	SAME(status_after(interrupt), SIGINT);
	SAME(WTERMSIG(status_after(give_up)), SIGABRT);
	SAME(status_after(skip_handlers), 3 << 8);
	SAME(status_after(close_first), SIGTERM);
	SAME(status_after(handle_and_die), SIGTERM);
	SAME(status_after(handle_and_live), 0);
	for (int i = 0; i < 4; i++)
		SAME(status_after(terminate_in_a_verb), SIGTERM);
}

CASE(a_forked_child_prints_its_own_counters_and_not_its_parents)
{
	setenv("ANYVERBS_STATS", "1", 1);
	setup_soft0();
	check_carries(new_link());
	SAME(status_after(skip_handlers), 3 << 8);
	int status;
	if (!fork())
		raise(SIGTERM);
	CHECK(wait(&status) > 0 && status == SIGTERM, "a child without the device has ended with %#x", status);
	SAME(has_said("anyverbs"), 1);
	if (!fork())
		setup(), _exit(0);
	CHECK(wait(&status) > 0 && has_said("used no queue pair"), "a child without queue pairs says nothing");
}

static struct ibv_qp *with_inline(struct ibv_cq *cq, uint32_t size)
{
	caps.max_inline_data = size;
	return ibv_create_qp(pd, &(struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = caps, .qp_type = IBV_QPT_RC });
}

CASE(probes_for_features_print_nothing)
{
	setup_soft0();
	has_said(NULL);
	struct ibv_cq *cq = new_cq();
	NOT_MADE(ibv_reg_dmabuf_mr(pd, 0, PAGE, 0, -1, FULL), EBADF);
	SAME(ibv_query_ece(new_qp(IBV_QPT_RC, cq), &(struct ibv_ece){ 0 }), EOPNOTSUPP);
	NOT_MADE(with_inline(cq, 5000), EINVAL);
	for (uint32_t size = 2; with_inline(cq, size); size *= 2)
		;
	caps.max_inline_data = 0;
	struct link l = new_link();
	check_carries(l);
	for (struct ibv_sge *dst = bytes(64, 0); !receive(l, 0, *dst);)
		;
	give_up_soon();
	l = new_link();
	OK(ibv_destroy_qp(l.b));
	GIVES(l, write_to(0, 0, 1, 0), IBV_WC_RETRY_EXC_ERR);
	SAME(has_said("max_inline_data is 5000"), 1);
	SAME(has_said("anyverbs"), 1);
}
