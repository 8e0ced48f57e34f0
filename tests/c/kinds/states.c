/* Queue pair states: transitions, flushes and recovery. */
#include "link.h"

/* Takes a queue pair to RTS, trying each step first without each of its bits, and with a foreign one. */
static void connect_by_trial(struct ibv_qp *qp, uint32_t peer)
{
	conn.dest_qp_num = peer;
	for (int i = 0; i < 3; i++) {
		int mask = masks_of(qp)[i];
		enum ibv_qp_state before = state_of(qp);
		for (int bit = 1; bit <= mask; bit <<= 1)
			CHECK(!(mask & bit) || move_qp(qp, steps[i], mask & ~bit) > 0, "step %d gave no errno without %#x", i, bit);
		DENIED(move_qp(qp, steps[i], mask | (transport == UD ? IBV_QP_DEST_QPN : IBV_QP_QKEY)));
		SAME(state_of(qp), before);
		OK(move_qp(qp, steps[i], mask));
	}
}

CASE(each_step_takes_exactly_its_attributes, RC, UC, UD, XRC)
{
	setup();
	struct link l = unconnected_link(new_cq(), new_cq());
	connect_by_trial(l.a, l.b->qp_num);
	connect_by_trial(l.b, l.a->qp_num);
	check_carries(l);
}

CASE(steps_cannot_be_skipped_or_retraced, RC, UC, UD, XRC)
{
	setup();
	struct link l = unconnected_link(new_cq(), new_cq());
	for (int i = 1; i < 3; i++)
		DENIED(move_qp(l.a, steps[i], masks_of(l.a)[i]));
	connected(l);
	for (int i = 0; i < 2; i++)
		DENIED(move_qp(l.a, steps[i], masks_of(l.a)[i]));
	DENIED(move_qp(l.a, IBV_QPS_SQE, 0));
	check_carries(l);
	OK(move_qp(l.a, IBV_QPS_ERR, 0));
	DENIED(move_qp(l.a, IBV_QPS_RTS, 0));
}

CASE(a_roce_address_needs_a_grh, UC, XRC)
{
	setup();
	NEED(port.link_layer == IBV_LINK_LAYER_ETHERNET, "a RoCE port");
	struct link l = unconnected_link(new_cq(), new_cq());
	OK(move_qp(l.a, IBV_QPS_INIT, masks_of(l.a)[0]));
	conn.dest_qp_num = l.b->qp_num, conn.ah_attr.is_global = 0;
	DENIED(move_qp(l.a, IBV_QPS_RTR, masks_of(l.a)[1]));
	SAME(state_of(l.a), IBV_QPS_INIT);
}

CASE(a_query_returns_what_was_set, RC, UC, UD, XRC)
{
	setup();
	struct link l = new_link();
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	const int *masks = masks_of(l.a);
	OK(ibv_query_qp(l.a, &attr, IBV_QP_CAP | masks[0] | masks[1] | masks[2], &init));
	SAME(init.qp_type, transport);
	SAME(l.a->state, IBV_QPS_RTS);
	CHECK(init.send_cq == l.acq && attr.cap.max_send_wr >= caps.max_send_wr && attr.port_num == PORT, "wrong queues or port");
	if (transport == UD)
		SAME(attr.qkey, QKEY);
	else
		CHECK(attr.dest_qp_num == l.b->qp_num && attr.path_mtu == conn.path_mtu &&
		      !memcmp(&attr.ah_attr.grh.dgid, &gid, sizeof gid), "wrong path");
}

CASE(an_error_flushes_receives_old_and_new, RC, UC, UD)
{
	setup();
	struct link l = new_link();
	for (int i = 0; i < 3; i++)
		expect_message(l, i);
	OK(move_qp(l.b, IBV_QPS_ERR, 0));
	expect_message(l, 3);
	for (uint64_t i = 0; i < 4; i++) {
		struct ibv_wc wc = EXPECT(l.bcq, IBV_WC_WR_FLUSH_ERR);
		CHECK(wc.wr_id == i && wc.qp_num == l.b->qp_num, "flush %d has the wrong id or QP", (int)i);
	}
	QUIET(l.bcq);
}

/* Programs post such a marker to learn that the queue has drained. */
CASE(a_send_posted_after_an_error_is_flushed, RC, UC, UD, XRC)
{
	setup();
	struct link l = new_link();
	OK(move_qp(l.a, IBV_QPS_ERR, 0));
	struct ibv_send_wr marker = message(&NOTHING);
	marker.wr_id = 42;
	SAME(GIVES(l, marker, IBV_WC_WR_FLUSH_ERR).wr_id, 42);
}

CASE(a_reset_forgets_receives_and_allows_a_new_start, RC, UC, UD)
{
	setup();
	struct link l = new_link();
	check_carries(l);
	expect_message(l, 99);
	OK(move_qp(l.a, IBV_QPS_RESET, 0));
	OK(move_qp(l.b, IBV_QPS_RESET, 0));
	QUIET(l.bcq);
	conn.sq_psn = conn.rq_psn = 0xffffff; /* the next message wraps */
	connected(l);
	for (int i = 0; i < 2; i++)
		SAME(check_carries(l).wr_id, 0);
}

CASE(a_failed_send_stops_only_the_send_queue, UC, UD)
{
	setup();
	struct link l = new_link(), back = reversed(l);
	struct ibv_sge *dst = expect_message(back, 0), *bad = bytes(64, 1);
	bad->lkey ^= 1;
	GIVES(l, message(bad), IBV_WC_LOC_PROT_ERR);
	SAME(state_of(l.a), IBV_QPS_SQE);
	GIVES(l, message(bytes(64, 1)), IBV_WC_WR_FLUSH_ERR);
	DONE(back, message(bytes(64, 2)));
	check_received(back, dst, 2);
	OK(move_qp(l.a, IBV_QPS_RTS, 0));
	check_carries(l);
}

CASE(a_receiver_in_error_takes_nothing, RC, UC, UD, XRC)
{
	setup();
	give_up_soon();
	struct link l = new_link();
	check_carries(l);
	OK(move_qp(l.b, IBV_QPS_ERR, 0));
	struct ibv_mr *dst = new_mr(64, 0, FULL);
	struct ibv_send_wr wr = request(transport == UD ? IBV_WR_SEND : IBV_WR_RDMA_WRITE, bytes(64, 1), dst, 0);
	GIVES(l, wr, is_reliable() ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
	QUIET(l.bcq);
	CHECK(all_are(dst->addr, 64, 0), "the write landed");
}

CASE(huge_queues_are_refused, UC, UD)
{
	setup();
	struct ibv_cq *cq = new_cq();
	const struct ibv_qp_cap asks[] = { { UINT32_MAX, 1, 1, 1, 0 }, { 1, UINT32_MAX, 1, 1, 0 },
		{ 1, 1, UINT32_MAX, 1, 0 }, { 1, 1, 1, UINT32_MAX, 0 }, { 1, 1, 1, 1, 1 << 20 } };
	for (size_t i = 0; i < COUNT(asks); i++) {
		struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = asks[i], .qp_type = transport };
		NOT_MADE(ibv_create_qp(pd, &init), 0);
	}
}

CASE(a_message_waits_for_a_receiver_that_connects_late, RC, XRC)
{
	setup();
	struct link l = unconnected_link(new_cq(), new_cq());
	connect_qp(l.a, l.b->qp_num);
	conn.dest_qp_num = l.a->qp_num;
	OK(move_qp(l.b, IBV_QPS_INIT, masks_of(l.b)[0]));
	struct ibv_sge *dst = expect_message(l, 0);
	OK(post_on(l, message(bytes(64, 1))));
	QUIET(l.bcq);
	OK(move_qp(l.b, IBV_QPS_RTR, masks_of(l.b)[1]));
	check_received(l, dst, 1);
	CHECK(event_comes(IBV_EVENT_COMM_EST, l.b, WAIT_MS), "the first message in RTR raised no event");
}

CASE(a_draining_queue_holds_new_sends_until_rts, RC, UC, UD)
{
	setup();
	struct link l = new_link();
	check_carries(l);
	conn.en_sqd_async_notify = 1;
	OK(move_qp(l.a, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY));
	CHECK(event_comes(IBV_EVENT_SQ_DRAINED, l.a, WAIT_MS), "no event");
	struct ibv_sge *dst = expect_message(l, 0);
	OK(post_on(l, message(bytes(64, 1))));
	QUIET(l.bcq);
	OK(move_qp(l.a, IBV_QPS_RTS, 0));
	check_received(l, dst, 1);
}

CASE(a_forbidden_write_breaks_a_reliable_receiver_and_tells_it, RC, XRC)
{
	setup();
	struct link l = new_link();
	GIVES(l, write_to(0, 0, 64, 1), IBV_WC_REM_ACCESS_ERR);
	CHECK(event_comes(IBV_EVENT_QP_ACCESS_ERR, l.b, WAIT_MS), "no event");
	SAME(state_of(l.b), IBV_QPS_ERR);
}

CASE(a_forbidden_write_leaves_an_unreliable_receiver_working, UC)
{
	setup();
	struct link l = new_link();
	DONE(l, write_to(0, 0, 64, 1));
	check_carries(l);
}

/* A UC responder takes any PSN in a message's first packet. */
CASE(a_sender_that_is_reset_is_heard_from_its_first_psn_again, UC)
{
	setup();
	struct link l = new_link();
	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < 10; i++)
			check_carries(l);
		OK(move_qp(l.a, IBV_QPS_RESET, 0));
		connect_qp(l.a, l.b->qp_num);
	}
}
