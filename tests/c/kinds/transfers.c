/* What a message or a write carries, on every transport that has it. */
#include "peer.h"

CASE(a_completion_describes_its_message, RC, UC, UD, XRC)
{
	setup();
	struct link l = new_link();
	for (int immediate = 0; immediate < 2; immediate++) {
		struct ibv_sge *dst = expect_message(l, 7);
		struct ibv_send_wr wr = request(immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND, bytes(64, 3), NULL, 0);
		wr.wr_id = UINT64_MAX, wr.imm_data = 0x11223344;
		struct ibv_wc sent = DONE(l, wr), got = check_received(l, dst, 3);
		CHECK(sent.opcode == IBV_WC_SEND && sent.wr_id == UINT64_MAX && sent.qp_num == l.a->qp_num, "wrong send completion");
		CHECK(got.opcode == IBV_WC_RECV && got.wr_id == 7 && got.qp_num == l.b->qp_num, "wrong receive completion");
		SAME(!!(got.wc_flags & IBV_WC_WITH_IMM), immediate);
		CHECK(!immediate || got.imm_data == wr.imm_data, "the immediate changed");
	}
}

CASE(an_empty_message_takes_a_receive, RC, UC, UD, XRC)
{
	setup();
	struct link l = new_link();
	OK(receive(l, 0, transport == UD ? *bytes(GRH, 0) : NOTHING));
	DONE(l, message(&NOTHING));
	SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, header());
}

CASE(an_empty_write_needs_no_key, RC, UC, XRC)
{
	setup();
	struct link l = new_link();
	OK(receive(l, 0, NOTHING));
	DONE(l, one_sided(IBV_WR_RDMA_WRITE_WITH_IMM, NULL, 0, 0));
	SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, 0);
}

CASE(gathered_bytes_are_scattered_in_order, RC, UC, UD, XRC)
{
	setup();
	caps.max_send_sge = caps.max_recv_sge = 3;
	struct link l = new_link();
	struct ibv_sge from[] = { *bytes(1, 1), *bytes(99, 2), *bytes(400, 3) };
	/* For UD the first two entries split the header. */
	struct ibv_sge to[] = { *bytes(30, 0), *bytes(header() + 70, 0), *bytes(401, 0) };
	struct ibv_recv_wr *bad, recv = { .sg_list = to, .num_sge = 3 };
	OK(receive_list(l, &recv, &bad));
	struct ibv_send_wr wr = message(from);
	wr.num_sge = 3;
	DONE(l, wr);
	SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).byte_len, header() + 500);
	uint8_t joined[GRH + 501], *end = joined, *payload = joined + header();
	for (int i = 0; i < 3; i++)
		end = mempcpy(end, at(&to[i]), to[i].length);
	CHECK(payload[0] == 1 && all_are(payload + 1, 99, 2) && all_are(payload + 100, 400, 3) && !payload[500], "wrong bytes");
}

CASE(inline_bytes_are_copied_at_once, UC, UD, XRC)
{
	setup();
	caps.max_inline_data = 64;
	struct link l = new_link();
	struct ibv_sge *dst = expect_message(l, 0), src = { (uintptr_t)pages(64, 9), 64, 0 };
	struct ibv_send_wr wr = message(&src);
	wr.send_flags |= IBV_SEND_INLINE;
	OK(post_on(l, wr));
	memset(at(&src), 0, 64);
	check_received(l, dst, 9);
}

CASE(a_write_with_immediate_leaves_the_receive_buffer_alone, RC, UC, XRC)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *dst = new_mr(5000, 0, FULL);
	struct ibv_sge *unused = expect_message(l, 4);
	struct ibv_send_wr wr = request(IBV_WR_RDMA_WRITE_WITH_IMM, bytes(5000, 6), dst, 0);
	wr.imm_data = 77;
	SAME(DONE(l, wr).opcode, IBV_WC_RDMA_WRITE);
	struct ibv_wc wc = EXPECT(l.bcq, IBV_WC_SUCCESS);
	CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.imm_data == 77 && wc.wr_id == 4, "wrong completion");
	SAME(wc.byte_len, 5000);
	CHECK(all_are(dst->addr, 5000, 6) && all_are(at(unused), 64, 0), "wrong bytes");
}

CASE(a_message_follows_the_write_before_it, RC, UC, XRC)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *dst = new_mr(50000, 0, FULL);
	OK(receive(l, 0, NOTHING));
	OK(post_on(l, request(IBV_WR_RDMA_WRITE, bytes(50000, 8), dst, 0)));
	OK(post_on(l, message(&NOTHING)));
	EXPECT(l.bcq, IBV_WC_SUCCESS);
	CHECK(all_are(dst->addr, 50000, 8), "the message overtook the write");
}

CASE(a_fenced_write_carries_what_the_read_fetched, RC, XRC)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *src = new_mr(50000, 5, FULL), *dst = new_mr(50000, 0, FULL);
	struct ibv_sge *between = bytes(50000, 0);
	struct ibv_send_wr onward = request(IBV_WR_RDMA_WRITE, between, dst, 0);
	onward.send_flags |= IBV_SEND_FENCE;
	OK(post_on(l, request(IBV_WR_RDMA_READ, between, src, 0)));
	SAME(DONE(l, onward).opcode, IBV_WC_RDMA_READ);
	EXPECT(l.acq, IBV_WC_SUCCESS);
	CHECK(all_are(dst->addr, 50000, 5), "the write did not wait");
}

CASE(a_short_receive_is_not_overrun, RC, UC, UD, XRC)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *dst = new_mr(256, 0, FULL);
	OK(receive(l, 0, span(dst, 0, header() + 63)));
	GIVES(l, message(bytes(64, 7)), is_reliable() ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_SUCCESS);
	EXPECT(l.bcq, IBV_WC_LOC_LEN_ERR);
	CHECK(all_are(dst->addr + header() + 63, 64, 0), "bytes past the receive were written");
}

CASE(a_receive_needs_local_write, RC, UC, UD, XRC)
{
	setup();
	struct link l = new_link();
	struct ibv_mr *dst = new_mr(256, 0, 0);
	OK(receive(l, 0, whole(dst)));
	GIVES(l, message(bytes(64, 7)), is_reliable() ? IBV_WC_REM_OP_ERR : IBV_WC_SUCCESS);
	EXPECT(l.bcq, IBV_WC_LOC_PROT_ERR);
	CHECK(all_are(dst->addr, 256, 0), "read-only memory was written");
}

CASE(a_bad_local_key_fails_even_unsignaled, RC, UC, UD, XRC)
{
	setup();
	for (int past_end = 0; past_end < 2; past_end++) {
		struct link l = new_link();
		struct ibv_sge *src = bytes(64, 7);
		expect_message(l, 0);
		if (past_end)
			src->addr++;
		else
			src->lkey ^= 1;
		struct ibv_send_wr wr = message(src);
		wr.send_flags = 0;
		GIVES(l, wr, IBV_WC_LOC_PROT_ERR);
		QUIET(l.bcq);
	}
}

CASE(a_forbidden_write_changes_nothing, RC, UC, XRC)
{
	setup();
	enum { BAD_KEY, PAST_END, WRAPS, READ_ONLY, OTHER_PD, WAYS };
	uint8_t *mem = pages(PAGE, 0);
	for (int way = 0; way < WAYS; way++) {
		struct link l = new_link();
		struct ibv_pd *owner = way == OTHER_PD ? MADE(ibv_alloc_pd(ctx)) : pd;
		struct ibv_mr *dst = MADE(ibv_reg_mr(owner, mem, 64, way == READ_ONLY ? FULL & ~IBV_ACCESS_REMOTE_WRITE : FULL));
		uint64_t addr = way == WRAPS ? UINT64_MAX - 7 : (uintptr_t)mem + (way == PAST_END);
		enum ibv_wc_status s = outcome(l, write_to(addr, dst->rkey ^ (way == BAD_KEY), 64, 7));
		/* Nothing tells an unreliable sender. */
		CHECK(s == (is_reliable() ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS), "way %d: %s", way, ibv_wc_status_str(s));
	}
	usleep(QUIET_MS * 1000);
	CHECK(all_are(mem, PAGE, 0), "forbidden bytes were written");
}

CASE(a_message_that_finds_no_receive_is_dropped, UC, UD)
{
	setup();
	struct link l = new_link();
	DONE(l, message(bytes(64, 1)));
	QUIET(l.bcq);
	check_carries(l);
	SAME(state_of(l.b), IBV_QPS_RTS);
}

CASE(a_message_waits_for_its_receive, RC, XRC)
{
	setup();
	struct link l = new_link();
	OK(post_on(l, message(bytes(64, 1))));
	QUIET(l.acq);
	check_received(l, expect_message(l, 0), 1);
	EXPECT(l.acq, IBV_WC_SUCCESS);
}

/* A program that is busy elsewhere must not lose what it has posted receives for. */
CASE(a_burst_reaches_a_process_that_is_not_polling, RC, UC, UD, XRC)
{
	enum { BURST = 200, SIZE = 1024 };
	split();
	setup();
	caps.max_send_wr = caps.max_recv_wr = BURST;
	struct link l = crossed_link();
	struct ibv_mr *mr = new_mr(BURST * (GRH + SIZE), 0, FULL);
	for (int i = 0; !child && i < BURST; i++)
		OK(receive(l, i, span(mr, i * (GRH + SIZE), GRH + SIZE)));
	meet();
	for (int i = 0; child && i < BURST; i++) {
		struct ibv_sge sge = span(mr, i * SIZE, SIZE);
		memset(at(&sge), i, SIZE);
		OK(post_on(l, message(&sge)));
	}
	for (int i = 0; child && i < BURST; i++)
		EXPECT(l.acq, IBV_WC_SUCCESS);
	meet();
	for (int i = 0; !child && i < BURST; i++) {
		SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).wr_id, i);
		CHECK(all_are(mr->addr + i * (GRH + SIZE) + header(), SIZE, i), "message %d changed", i);
	}
	join();
}

CASE(a_completed_message_outlives_its_sender, RC, UC, UD, XRC)
{
	split();
	setup();
	struct link l = crossed_link();
	struct ibv_sge *dst = expect_message(l, 0);
	meet();
	if (!child) {
		DONE(l, message(bytes(64, 4)));
		destroy_link(l);
	}
	join();
	check_received(l, dst, 4);
}

CASE(only_a_reliable_sender_learns_of_a_dead_peer, RC, UC, UD, XRC)
{
	split();
	setup();
	give_up_soon();
	struct link l = crossed_link();
	check_crosses(l);
	if (!child)
		pause();
	kill_child();
	struct ibv_send_wr wr = message(bytes(1024, 1));
	/* More than any ring towards the dead process holds. */
	for (int i = 0; i < (is_reliable() ? 1 : 600); i++)
		GIVES(l, wr, is_reliable() ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
	SAME(state_of(l.a), is_reliable() ? IBV_QPS_ERR : IBV_QPS_RTS);
}
