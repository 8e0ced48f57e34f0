/* Threads that share a context, a queue pair or a completion queue. */
#include "link.h"
#include <pthread.h>

enum { THREADS = 4, EACH = 250, TOTAL = THREADS * EACH };

static struct link shared[THREADS];
static struct ibv_mr *recv_mr;
static _Atomic int sent[TOTAL], received[TOTAL], completions;

static void in_threads(void *(*work)(void *))
{
	pthread_t threads[THREADS];
	for (intptr_t i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, work, (void *)i));
	for (int i = 0; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));
}

/* Counts whatever completions there are, whichever thread they belong to. */
static void reap(void)
{
	struct ibv_wc wc[8];
	int n = ibv_poll_cq(shared[0].acq, COUNT(wc), wc);
	CHECK(n >= 0, "ibv_poll_cq returned %d", n);
	for (int i = 0; i < n; i++) {
		SAME(wc[i].status, IBV_WC_SUCCESS);
		if (wc[i].opcode == IBV_WC_RECV)
			received[*(uint64_t *)(recv_mr->addr + wc[i].wr_id * 64 + header())]++;
		else
			sent[wc[i].wr_id]++;
	}
	completions += n;
	if (!n)
		usleep(100);
}

static void *send_and_reap(void *thread)
{
	struct link l = shared[(intptr_t)thread];
	struct ibv_mr *numbers = new_mr(8 * EACH, 0, 0);
	for (int i = 0; i < EACH; i++) {
		struct ibv_sge sge = span(numbers, 8 * i, 8);
		struct ibv_send_wr wr = message(&sge);
		*(uint64_t *)at(&sge) = wr.wr_id = (intptr_t)thread * EACH + i;
		OK(receive(l, wr.wr_id, span(recv_mr, wr.wr_id * 64, 64)));
		OK(post_on(l, wr));
		reap();
	}
	while (completions < 2 * TOTAL)
		reap();
	return NULL;
}

static void check_each_message_counts_once(int links)
{
	caps.max_send_wr = caps.max_recv_wr = TOTAL;
	recv_mr = new_mr(64 * TOTAL, 0, FULL);
	struct ibv_cq *cq = MADE(ibv_create_cq(ctx, 2 * TOTAL, NULL, NULL, 0));
	for (int i = 0; i < THREADS; i++)
		shared[i] = i < links ? connected(unconnected_link(cq, cq)) : shared[0];
	in_threads(send_and_reap);
	for (int i = 0; i < TOTAL; i++)
		CHECK(sent[i] == 1 && received[i] == 1, "message %d: sent %d times, received %d", i, sent[i], received[i]);
}

CASE(threads_share_a_queue_pair, RC, UC, UD, XRC)
{
	setup();
	check_each_message_counts_once(1);
}

CASE(threads_share_a_receive_queue, RC, UD)
{
	setup();
	shared_rq = new_srq(TOTAL);
	check_each_message_counts_once(THREADS);
}

/* Uses none of the harness's settings that a call changes. */
static void *make_use_and_destroy(void *)
{
	for (int round = 0; round < 20; round++) {
		struct ibv_cq *cq = new_cq();
		struct ibv_qp *qp = MADE(ibv_create_qp(pd, &(struct ibv_qp_init_attr){
			.send_cq = cq, .recv_cq = cq, .cap = caps, .qp_type = IBV_QPT_RC }));
		struct ibv_qp_attr attr = conn;
		attr.dest_qp_num = qp->qp_num;
		for (int i = 0; i < 3; i++) {
			attr.qp_state = steps[i];
			OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | rc_masks[i]));
		}
		check_works((struct pair){ qp, qp, cq, cq });
		OK(ibv_destroy_qp(qp));
		OK(ibv_destroy_cq(cq));
		OK(ibv_close_device(MADE(ibv_open_device(ctx->device))));
	}
	return NULL;
}

CASE(threads_share_a_context)
{
	setup();
	in_threads(make_use_and_destroy);
	OK(ibv_dealloc_pd(pd));
}

static void *make_link(void *)
{
	setup();
	shared[0] = new_link();
	return NULL;
}

CASE(objects_outlive_the_thread_that_made_them)
{
	pthread_t thread;
	OK(pthread_create(&thread, NULL, make_link, NULL));
	OK(pthread_join(thread, NULL));
	check_carries(shared[0]);
}

/* A thread of the library's own would take the signal, whose default action ends the process. */
CASE(a_blocked_signal_waits_for_the_program)
{
	setup();
	check_carries(new_link());
	sigset_t set;
	sigemptyset(&set);
	sigaddset(&set, SIGUSR1);
	OK(pthread_sigmask(SIG_BLOCK, &set, NULL));
	OK(kill(getpid(), SIGUSR1));
	usleep(QUIET_MS * 1000);
	SAME(sigwaitinfo(&set, NULL), SIGUSR1);
}

static struct ibv_comp_channel *channels[THREADS];

static void *await_event(void *thread)
{
	struct ibv_cq *cq;
	void *context;
	OK(ibv_get_cq_event(channels[(intptr_t)thread], &cq, &context));
	ibv_ack_cq_events(cq, 1);
	return cq;
}

CASE(each_sleeper_gets_its_own_event_after_one_was_cancelled)
{
	setup();
	pthread_t threads[THREADS];
	for (intptr_t i = 0; i < THREADS; i++) {
		channels[i] = MADE(ibv_create_comp_channel(ctx));
		shared[i] = connected(unconnected_link(new_cq(), MADE(ibv_create_cq(ctx, 16, NULL, channels[i], 0))));
	}
	void *result;
	OK(pthread_create(&threads[0], NULL, await_event, NULL));
	usleep(QUIET_MS * 1000);
	OK(pthread_cancel(threads[0]));
	OK(pthread_join(threads[0], &result));
	CHECK(result == PTHREAD_CANCELED, "the wait ended by itself");

	for (int round = 0; round < 2 * THREADS; round++) {
		for (intptr_t i = 0; i < THREADS; i++) {
			OK(ibv_req_notify_cq(shared[i].bcq, 0));
			OK(pthread_create(&threads[i], NULL, await_event, (void *)i));
		}
		usleep(round * 1000);
		for (int step = 0; step < THREADS; step++) {
			int i = (round + step) % THREADS;
			struct ibv_sge *dst = expect_message(shared[i], 0);
			OK(post_on(shared[i], message(bytes(64, round))));
			OK(pthread_join(threads[i], &result));
			CHECK(result == shared[i].bcq, "thread %d got another queue's event", i);
			check_received(shared[i], dst, round);
			EXPECT(shared[i].acq, IBV_WC_SUCCESS);
		}
	}
}
