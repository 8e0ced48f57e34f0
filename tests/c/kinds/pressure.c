/* Floods, long messages, and peers that stop or die with work in flight. */
#include "peer.h"

enum { FLOOD = 3000, LONG = 8 << 20 };

/* Sends one message after another, each of which must succeed. */
static void flood(struct link l)
{
	struct ibv_send_wr wr = message(bytes(1024, 1));
	for (int i = 1; i <= FLOOD; i++) {
		OK(post_on(l, wr));
		for (int j = 0; i % 10 == 0 && j < 10; j++)
			EXPECT(l.acq, IBV_WC_SUCCESS);
	}
}

static void freeze_child(void)
{
	OK(kill(child, SIGSTOP));
	SAME(waitpid(child, NULL, WUNTRACED), child);
}

CASE(a_flood_that_finds_no_receives_is_dropped, UC, UD)
{
	split();
	setup();
	struct link l = crossed_link();
	if (child)
		flood(l);
	meet();
	QUIET(l.bcq);
	check_crosses(l);
	join();
}

/* A card needs no acknowledgement for these, so a debugger at one end does not stop the other. */
CASE(a_stopped_receiver_does_not_stop_an_unreliable_sender, UC, UD)
{
	split();
	setup();
	struct link l = crossed_link();
	check_crosses(l);
	if (!child)
		pause();
	freeze_child();
	flood(l);
	kill_child();
}

CASE(a_long_message_arrives_whole, RC, UC, XRC)
{
	split();
	setup();
	struct link l = crossed_link();
	struct ibv_sge *dst = bytes(LONG, 0);
	OK(receive(l, 0, *dst));
	meet();
	DONE(l, message(bytes(LONG, 3)));
	check_received(l, dst, 3);
	meet();
	join();
}

CASE(a_long_message_that_is_dropped_leaves_no_tail, UC)
{
	setup();
	struct link l = new_link();
	DONE(l, message(bytes(1 << 20, 1)));
	QUIET(l.bcq);
	check_carries(l);
}

/* The receive that the dead sender had begun to fill may be lost, but no other. */
CASE(a_sender_that_dies_midway_does_not_block_a_shared_queue, RC)
{
	split();
	setup();
	shared_rq = new_srq(4);
	struct link l = crossed_link(), local = new_link();
	struct ibv_sge *dst = bytes(LONG, 0);
	for (int i = 0; i < 2; i++)
		OK(receive(l, i, *dst));
	meet();
	if (!child) {
		OK(post_on(l, message(dst)));
		kill(getpid(), SIGKILL);
	}
	SAME(waitpid(child, NULL, 0), child);
	DONE(local, message(&NOTHING));
	EXPECT(local.bcq, IBV_WC_SUCCESS);
}

CASE(a_waiting_message_fails_when_its_receiver_dies, RC, XRC)
{
	split();
	setup();
	give_up_soon();
	struct link l = crossed_link();
	meet();
	if (!child)
		pause();
	OK(post_on(l, message(bytes(64, 1)))); /* there is no receive, and RNR retries never end */
	QUIET(l.acq);
	kill_child();
	EXPECT(l.acq, IBV_WC_RETRY_EXC_ERR);
}

/* A kernel device lives on for as long as its queues are mapped. */
CASE(closing_the_device_ends_remote_access, RC, UC, XRC)
{
	split();
	setup_soft0();
	MADE(ibv_open_device(ctx->device)); /* keeps the library at work */
	give_up_soon();
	struct link l = crossed_link();
	struct ibv_mr *mr = new_mr(64, 0, FULL);
	void *mem = mr->addr;
	uint64_t addr = swap((uintptr_t)mem), rkey = swap(mr->rkey);
	if (child) {
		DONE(l, write_to(addr, rkey, 64, 1));
		meet();
		meet();
		SAME(outcome(l, write_to(addr, rkey, 64, 2)) != IBV_WC_SUCCESS, is_reliable());
		meet();
	} else {
		CHECK(become(mem, 64, 1), "the first write did not land");
		meet();
		OK(ibv_close_device(ctx));
		meet();
		meet();
		usleep(QUIET_MS * 1000);
		CHECK(all_are(mem, 64, 1), "a closed device wrote to memory");
	}
	join();
}
