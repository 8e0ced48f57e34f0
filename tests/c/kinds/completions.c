/* Completion queues: events, solicited events, resizing, moderation and extended polling. */
#include "peer.h"

static struct ibv_comp_channel *channel;

static struct ibv_cq *notifying_cq(void)
{
	channel = channel ?: MADE(ibv_create_comp_channel(ctx));
	return MADE(ibv_create_cq(ctx, 256, &channel, channel, 0));
}

/* A link whose receiver has a channel. */
static struct link notifying_link(void)
{
	setup();
	return connected(unconnected_link(new_cq(), notifying_cq()));
}

static void take_event(struct ibv_cq *want)
{
	struct ibv_cq *cq;
	void *context;
	CHECK(readable(channel->fd, WAIT_MS), "no event");
	OK(ibv_get_cq_event(channel, &cq, &context));
	CHECK(cq == want && context == &channel, "the event names the wrong queue or context");
	ibv_ack_cq_events(cq, 1);
}

#define NO_EVENT() CHECK(!readable(channel->fd, QUIET_MS), "a stray event")

static void deliver(struct link l, unsigned flags)
{
	struct ibv_send_wr wr = message(bytes(64, 1));
	wr.send_flags |= flags;
	expect_message(l, 0);
	DONE(l, wr);
}

CASE(each_arming_gives_one_event, RC, UC, UD, XRC)
{
	struct link l = notifying_link();
	check_carries(l);
	NO_EVENT();
	for (int i = 0; i < 2; i++) {
		OK(ibv_req_notify_cq(l.bcq, 0));
		deliver(l, 0);
		take_event(l.bcq);
		EXPECT(l.bcq, IBV_WC_SUCCESS);
	}
	check_carries(l);
	NO_EVENT();
}

CASE(only_a_solicited_message_wakes_a_choosy_receiver, RC, UC, UD, XRC)
{
	struct link l = notifying_link();
	OK(ibv_req_notify_cq(l.bcq, 1));
	deliver(l, 0);
	NO_EVENT();
	deliver(l, IBV_SEND_SOLICITED);
	take_event(l.bcq);
	for (int i = 0; i < 2; i++)
		EXPECT(l.bcq, IBV_WC_SUCCESS);
}

CASE(a_failure_is_solicited_and_a_send_is_not)
{
	setup();
	struct link l = connected(unconnected_link(notifying_cq(), new_cq()));
	OK(ibv_req_notify_cq(l.acq, 1));
	deliver(l, IBV_SEND_SOLICITED);
	NO_EVENT();
	OK(post_on(l, write_to(0, 0, 64, 1)));
	take_event(l.acq);
}

CASE(arming_for_all_outranks_arming_for_solicited)
{
	struct link l = notifying_link();
	for (int first = 0; first < 2; first++) {
		OK(ibv_req_notify_cq(l.bcq, first));
		OK(ibv_req_notify_cq(l.bcq, !first));
		deliver(l, 0);
		take_event(l.bcq);
		EXPECT(l.bcq, IBV_WC_SUCCESS);
	}
}

CASE(another_process_wakes_a_sleeping_receiver, RC, UC, UD, XRC)
{
	split();
	setup();
	struct link l = crossed(unconnected_link(new_cq(), notifying_cq()));
	for (int solicited = 0; solicited < 2; solicited++) {
		OK(ibv_req_notify_cq(l.bcq, solicited));
		struct ibv_sge *dst = expect_message(l, 0);
		struct ibv_send_wr wr = message(bytes(64, 1));
		wr.send_flags |= solicited ? IBV_SEND_SOLICITED : 0;
		meet();
		if (child) {
			usleep(20000); /* long enough for any spinning to end */
			DONE(l, wr);
		} else {
			take_event(l.bcq);
			check_received(l, dst, 1);
		}
	}
	join();
}

/* An iSER target relies on this: it leaves its login phase when its SEND completes. */
CASE(a_send_completes_before_the_reply_that_it_caused)
{
	const uint32_t lengths[] = { 0, 8, 64, 5 * PAGE, 300 << 10 };
	int answers = split();
	setup();
	struct ibv_cq *cq = new_cq();
	struct ibv_qp *qp = new_qp(IBV_QPT_RC, cq);
	connect_qp(qp, swap(qp->qp_num));
	struct ibv_mr *from = new_mr(300 << 10, 1, FULL), *to = new_mr(300 << 10, 0, FULL);
	for (int i = 0; i < 2; i++)
		OK(post_recv(qp, 0, whole(to)));
	meet();
	for (size_t i = 0; i < 20 * COUNT(lengths); i++) {
		if (answers)
			SAME(EXPECT(cq, IBV_WC_SUCCESS).opcode, IBV_WC_RECV);
		OK(post_op(qp, IBV_WR_SEND, span(from, 0, answers ? lengths[i / 20] : 64), NULL, 0));
		SAME(EXPECT(cq, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
		if (!answers)
			SAME(EXPECT(cq, IBV_WC_SUCCESS).opcode, IBV_WC_RECV);
		OK(post_recv(qp, 0, whole(to)));
	}
	meet();
	join();
}

CASE(a_nonblocking_channel_gives_eagain)
{
	notifying_link();
	struct ibv_cq *cq;
	struct ibv_async_event event;
	void *context;
	OK(fcntl(channel->fd, F_SETFL, O_NONBLOCK));
	OK(fcntl(ctx->async_fd, F_SETFL, O_NONBLOCK));
	SAME(ibv_get_cq_event(channel, &cq, &context), -1);
	SAME(errno, EAGAIN);
	SAME(ibv_get_async_event(ctx, &event), -1);
	SAME(errno, EAGAIN);
}

CASE(resizing_keeps_the_completions_in_order)
{
	setup();
	caps.max_recv_wr = 256;
	struct link l = connected(unconnected_link(new_cq(), MADE(ibv_create_cq(ctx, 8, NULL, NULL, 0))));
	for (int i = 0; i < 5; i++) /* so that the entries below wrap */
		check_carries(l);
	for (int i = 0; i < 200; i++) {
		if (i == 6) {
			QUIET(l.acq);
			CHECK(ibv_resize_cq(l.bcq, 2) > 0 || l.bcq->cqe >= 6, "the queue became smaller than its contents");
			OK(ibv_resize_cq(l.bcq, 200));
			CHECK(l.bcq->cqe >= 200, "cqe is %d", l.bcq->cqe);
		}
		OK(receive(l, i, NOTHING));
		DONE(l, message(&NOTHING));
	}
	for (int i = 0; i < 200; i++)
		SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).wr_id, i);
	OK(ibv_resize_cq(l.bcq, 4));
	check_carries(l);
}

CASE(impossible_sizes_and_vectors_are_refused)
{
	setup();
	struct ibv_cq *cq = new_cq();
	const int sizes[] = { 0, -1, dev.max_cqe + 1 };
	for (size_t i = 0; i < COUNT(sizes); i++) {
		NOT_MADE(ibv_create_cq(ctx, sizes[i], NULL, NULL, 0), EINVAL);
		SAME(ibv_resize_cq(cq, sizes[i]), EINVAL);
	}
	NOT_MADE(ibv_create_cq(ctx, 1, NULL, NULL, ctx->num_comp_vectors), EINVAL);
}

CASE(moderation_may_delay_an_event_but_not_lose_it)
{
	struct link l = notifying_link();
	NEED(extended_attributes().cq_mod_caps.max_cq_count, "CQ moderation");
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE, { .cq_count = 8, .cq_period = 1000 } };
	OK(ibv_modify_cq(l.bcq, &attr));
	OK(ibv_req_notify_cq(l.bcq, 0));
	deliver(l, 0);
	take_event(l.bcq);
	attr.attr_mask = 1 << 10;
	DENIED(ibv_modify_cq(l.bcq, &attr));
}

static void start_poll(struct ibv_cq_ex *cq)
{
	while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 }) == ENOENT)
		usleep(500);
}

CASE(extended_polling_reads_every_field, RC, UC, UD, XRC)
{
	setup();
	struct ibv_cq_ex *cq = OFFERED(ibv_create_cq_ex(ctx, &(struct ibv_cq_init_attr_ex){
		.cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS }), "extended CQs");
	struct link l = connected(unconnected_link(new_cq(), ibv_cq_ex_to_cq(cq)));
	struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, bytes(64, 1), NULL, 0);
	wr.imm_data = 77;
	expect_message(l, 5);
	DONE(l, wr);
	start_poll(cq);
	CHECK(!cq->status && cq->wr_id == 5 && ibv_wc_read_opcode(cq) == IBV_WC_RECV, "wrong completion");
	SAME(ibv_wc_read_byte_len(cq), header() + 64);
	SAME(ibv_wc_read_imm_data(cq), 77);
	SAME(ibv_wc_read_qp_num(cq), l.b->qp_num);
	if (transport == UD) {
		SAME(ibv_wc_read_src_qp(cq), l.a->qp_num);
		SAME(ibv_wc_read_wc_flags(cq), IBV_WC_WITH_IMM | IBV_WC_GRH);
	}
	ibv_end_poll(cq);
}

CASE(an_overrun_by_receives_is_reported, RC, UD)
{
	setup();
	struct ibv_cq *cq = MADE(ibv_create_cq(ctx, 4, NULL, NULL, 0));
	int count = caps.max_send_wr = caps.max_recv_wr = 2 * cq->cqe + 4, kept = 0;
	struct link l = connected(unconnected_link(new_cq(), cq));
	for (int i = 0; i < count; i++)
		expect_message(l, i);
	for (int i = 0; i < count; i++)
		OK(post_on(l, message(&NOTHING)));
	/* Hidden room may hold them all. */
	if (event_comes(IBV_EVENT_CQ_ERR, cq, 3 * QUIET_MS))
		return;
	for (long long end = now_ms() + WAIT_MS; kept < count && now_ms() < end; usleep(500)) {
		struct ibv_wc wc;
		kept += ibv_poll_cq(cq, 1, &wc) == 1 && !wc.status;
	}
	CHECK(kept == count || event_comes(IBV_EVENT_CQ_ERR, cq, 0), "%d of %d kept, and no event", kept, count);
}

CASE(a_queue_that_ignores_overruns_keeps_the_latest)
{
	setup_soft0();
	struct ibv_cq *cq = ibv_cq_ex_to_cq(MADE(ibv_create_cq_ex(ctx, &(struct ibv_cq_init_attr_ex){ .cqe = 4,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS,
		.flags = IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN | IBV_CREATE_CQ_ATTR_SINGLE_THREADED })));
	struct link l = connected(unconnected_link(new_cq(), cq));
	for (int i = 0; i < 11; i++) {
		expect_message(l, i);
		DONE(l, message(bytes(64, i)));
	}
	/* A send can complete an instant before its receive. */
	SAME(state_of(l.b), IBV_QPS_RTS);
	for (int i = 7; i < 11; i++)
		SAME(EXPECT(cq, IBV_WC_SUCCESS).wr_id, i);
	check_carries(l);
}

CASE(sq_sig_all_signals_every_send, RC, UC, UD)
{
	setup();
	struct link l = unconnected_link(new_cq(), new_cq());
	l.a = MADE(ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = l.acq, .recv_cq = l.acq, .cap = caps, .qp_type = transport, .sq_sig_all = 1 }));
	connected(l);
	struct ibv_send_wr wr = message(&NOTHING);
	wr.send_flags = 0;
	expect_message(l, 0);
	DONE(l, wr);
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };
	OK(ibv_query_rt_values_ex(ctx, &values));
	return values.raw_clock.tv_sec * 1000000000ULL + values.raw_clock.tv_nsec;
}

CASE(a_timestamp_is_on_the_devices_clock, RC, UD)
{
	setup();
	NEED(extended_attributes().completion_timestamp_mask, "timestamps");
	struct ibv_cq_ex *cq = MADE(ibv_create_cq_ex(ctx, &(struct ibv_cq_init_attr_ex){
		.cqe = 16, .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP }));
	struct link l = connected(unconnected_link(new_cq(), ibv_cq_ex_to_cq(cq)));
	uint64_t before = device_clock();
	deliver(l, 0);
	start_poll(cq);
	uint64_t stamp = ibv_wc_read_completion_ts(cq);
	ibv_end_poll(cq);
	CHECK(before <= stamp && stamp <= device_clock(), "the stamp is not between the send and the poll");
}
