/* What strict mode refuses or reports, and the faults of ports and of the whole device. */
#include "link.h"
#include "stderr.h"

static void setup_strict(void)
{
	setenv("ANYVERBS_STRICT", "1", 1);
	setup_soft0();
}

static struct ibv_send_wr unsignaled(struct ibv_send_wr wr)
{
	wr.send_flags = 0;
	return wr;
}

CASE(sizes_are_exactly_those_asked_for, RC, UD)
{
	setup_strict();
	caps.max_inline_data = 3;
	struct link l = new_link();
	SAME(caps.max_inline_data, 3);
	struct ibv_send_wr wr = message(bytes(4, 1));
	wr.send_flags |= IBV_SEND_INLINE;
	DENIED(post_on(l, wr));
}

CASE(a_completion_queue_has_no_hidden_room, RC)
{
	setup_strict();
	struct link l = connected(unconnected_link(new_cq(), MADE(ibv_create_cq(ctx, 4, NULL, NULL, 0))));
	for (int i = 0; i < 6; i++) {
		if (i == 4) {
			state_of(l.b);
			EXPECT(l.bcq, IBV_WC_SUCCESS);
		}
		expect_message(l, i);
		OK(post_on(l, message(bytes(64, i))));
		if (i < 5)
			EXPECT(l.acq, IBV_WC_SUCCESS);
	}
	CHECK(event_comes(IBV_EVENT_CQ_ERR, l.bcq, WAIT_MS), "five completions fit a queue of four");
}

CASE(a_send_slot_is_free_only_once_a_later_completion_is_polled, RC, UC, UD, XRC)
{
	setup_strict();
	caps.max_send_wr = 4;
	struct link l = new_link();
	for (int round = 0; round < 3; round++) {
		for (int i = 0; i < 4; i++) {
			struct ibv_sge *dst = expect_message(l, i);
			struct ibv_send_wr wr = message(bytes(64, i));
			OK(post_on(l, i == 3 ? wr : unsignaled(wr)));
			check_received(l, dst, i);
		}
		SAME(post_on(l, message(bytes(64, 0))), ENOMEM);
		EXPECT(l.acq, IBV_WC_SUCCESS);
	}
}

CASE(a_source_is_read_late_and_a_change_is_reported, RC)
{
	setup_strict();
	has_said(NULL);
	struct link l = new_link();
	struct ibv_mr *target = new_mr(64, 0, FULL);
	struct ibv_send_wr wr = write_to((uintptr_t)target->addr, target->rkey, 64, 1);
	DONE(l, wr);
	struct ibv_send_wr fetch = request(IBV_WR_RDMA_READ, wr.sg_list, new_mr(64, 9, FULL), 0), fenced = wr;
	fetch.send_flags = 0, fetch.next = &fenced, fenced.send_flags |= IBV_SEND_FENCE;
	DONE(l, fetch);
	CHECK(!has_said("changed"), "a source that the program left alone was reported");
	/* The device may get there first now and then, if this thread loses its core. */
	for (int fill = 2; !all_are(target->addr, 64, 0xff); fill++) {
		CHECK(fill < 50, "the source is always read within the post");
		memset(at(wr.sg_list), fill, 64);
		OK(post_on(l, wr));
		memset(at(wr.sg_list), 0xff, 64);
		EXPECT(l.acq, IBV_WC_SUCCESS);
	}
	CHECK(has_said("changed while the WRITE"), "the change was not reported");
}

CASE(a_long_wait_for_a_receive_is_reported_once, RC, XRC)
{
	setup_strict();
	has_said(NULL);
	struct link l = new_link();
	for (int round = 0; round < 2; round++) {
		OK(post_on(l, message(bytes(64, 1))));
		for (long long end = now_ms() + WAIT_MS; !has_said("for a receive"); usleep(10000))
			CHECK(now_ms() < end, "the wait was not reported");
		usleep(round * 1300000);
		check_received(l, expect_message(l, 0), 1);
		EXPECT(l.acq, IBV_WC_SUCCESS);
	}
	SAME(has_said("the SEND with wr_id"), 1);
}

CASE(what_is_left_alive_is_reported)
{
	setup_strict();
	has_said(NULL);
	OK(ibv_destroy_cq(new_cq()));
	new_mr(64, 0, 0);
	new_mr(64, 0, 0);
	OK(ibv_close_device(ctx));
	CHECK(has_said("the device is closed: 2 ibv_mr, 1 ibv_pd\n"), "the report is missing or wrong");
}

CASE(a_port_goes_down_and_up_with_its_events)
{
	setenv("ANYVERBS_FAULT", "port-down=0; port-up=1s", 1);
	setup_soft0();
	struct ibv_async_event event;
	for (int i = 0; i < 2; i++) {
		OK(ibv_get_async_event(ctx, &event));
		SAME(event.event_type, i ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
		SAME(event.element.port_num, PORT);
		ibv_ack_async_event(&event);
	}
	check_carries(new_link());
}

CASE(packet_faults_reach_every_type, RC, UC, UD, XRC)
{
	setenv("ANYVERBS_FAULT", "loss=100%", 1);
	setup_soft0();
	give_up_soon();
	struct link l = new_link();
	expect_message(l, 0);
	GIVES(l, message(bytes(64, 1)), is_reliable() ? IBV_WC_RETRY_EXC_ERR : IBV_WC_SUCCESS);
	QUIET(l.bcq);
}
