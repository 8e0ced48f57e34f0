/* Memory windows of both types. */
#include "peer.h"

/* Every window here shows bytes 64 to 127 of this region, which has no remote access of its own. */
static struct ibv_mr *region;

static struct ibv_mw *new_window(enum ibv_mw_type type)
{
	if (!region) {
		setup();
		NEED(dev.max_mw, "memory windows");
		region = new_mr(PAGE, 0, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	}
	return OFFERED(ibv_alloc_mw(pd, type), "this type of window");
}

static struct ibv_mw_bind_info view(unsigned access)
{
	return (struct ibv_mw_bind_info){ region, (uintptr_t)region->addr + 64, 64, access };
}

/* Binds through the receiver, to which a window of type 2 is then tied. True if that worked. */
static int bind_to(struct link l, struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	struct ibv_send_wr wr = request(IBV_WR_BIND_MW, NULL, NULL, 0);
	wr.bind_mw.mw = mw, wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey), wr.bind_mw.bind_info = info;
	struct ibv_mw_bind bind = { .send_flags = IBV_SEND_SIGNALED, .bind_info = info };
	if (mw->type == IBV_MW_TYPE_1 ? ibv_bind_mw(l.b, mw, &bind) : post(l.b, wr))
		return 0;
	struct ibv_wc wc = NEXT(l.bcq);
	SAME(wc.status ?: wc.opcode, wc.status ? IBV_WC_MW_BIND_ERR : IBV_WC_BIND_MW);
	if (!wc.status && mw->type == IBV_MW_TYPE_2)
		mw->rkey = wr.bind_mw.rkey;
	return !wc.status;
}

static struct link bound_link(struct ibv_mw *mw, unsigned access)
{
	struct link l = new_link();
	CHECK(bind_to(l, mw, view(access)), "cannot bind a window of type %d", mw->type);
	return l;
}

static struct ibv_send_wr through(uint32_t rkey, int offset, int fill)
{
	return write_to(view(0).addr + offset, rkey, 64, fill);
}

static struct ibv_send_wr invalidation(enum ibv_wr_opcode op, uint32_t rkey)
{
	struct ibv_send_wr wr = request(op, NULL, NULL, 0);
	wr.invalidate_rkey = rkey;
	return wr;
}

#define BOTH_TYPES(mw) for (struct ibv_mw *mw = new_window(1); mw; mw = mw->type == 1 ? new_window(2) : NULL)

CASE(a_window_opens_its_range, RC, UC)
{
	BOTH_TYPES(mw) {
		struct link l = bound_link(mw, IBV_ACCESS_REMOTE_WRITE);
		DONE(l, through(mw->rkey, 0, mw->type));
		CHECK(become(region->addr + 64, 64, mw->type), "the write did not land");
	}
}

CASE(reads_and_atomics_pass_through_a_window, RC)
{
	BOTH_TYPES(mw) {
		struct link l = bound_link(mw, REMOTE);
		struct ibv_sge *word = bytes(8, 0);
		DONE(l, one_sided(IBV_WR_ATOMIC_FETCH_AND_ADD, word, view(0).addr, mw->rkey));
		DONE(l, one_sided(IBV_WR_RDMA_READ, word, view(0).addr, mw->rkey));
		SAME(*(uint64_t *)at(word), mw->type);
	}
}

CASE(a_window_opens_nothing_else, RC)
{
	for (int offset = -1; offset <= 1; offset++) {
		BOTH_TYPES(mw) {
			struct link l = bound_link(mw, offset ? REMOTE : IBV_ACCESS_REMOTE_READ);
			GIVES(l, through(mw->rkey, offset, 1), IBV_WC_REM_ACCESS_ERR);
		}
	}
	BOTH_TYPES(unbound) {
		struct link l = new_link();
		GIVES(l, through(unbound->rkey, 0, 1), IBV_WC_REM_ACCESS_ERR);
	}
	CHECK(all_are(region->addr, PAGE, 0), "the region changed");
}

CASE(a_windows_key_is_no_local_key, RC)
{
	struct ibv_mw *mw = new_window(1);
	struct link l = bound_link(mw, REMOTE);
	expect_message(l, 0);
	GIVES(l, message(&(struct ibv_sge){ view(0).addr, 64, mw->rkey }), IBV_WC_LOC_PROT_ERR);
}

CASE(a_bad_bind_fails, RC)
{
	enum { NOT_BINDABLE, NOT_WRITABLE, PAST_END, OTHER_PD, WAYS };
	for (int way = 0; way < WAYS; way++) {
		BOTH_TYPES(mw) {
			struct ibv_mw_bind_info info = view(IBV_ACCESS_REMOTE_WRITE);
			int access = way == NOT_BINDABLE ? FULL : IBV_ACCESS_MW_BIND | (way == NOT_WRITABLE ? 0 : IBV_ACCESS_LOCAL_WRITE);
			struct ibv_pd *owner = way == OTHER_PD ? MADE(ibv_alloc_pd(ctx)) : pd;
			info.mr = MADE(ibv_reg_mr(owner, region->addr, way == PAST_END ? 127 : PAGE, access));
			CHECK(!bind_to(new_link(), mw, info), "way %d bound a window of type %d", way, mw->type);
			OK(ibv_dereg_mr(info.mr));
		}
	}
}

CASE(a_datagram_queue_pair_cannot_bind, UD)
{
	BOTH_TYPES(mw) {
		struct link l = new_link();
		CHECK(!bind_to(l, mw, view(REMOTE)), "a window of type %d was bound", mw->type);
	}
}

CASE(a_bound_window_holds_its_region_until_it_is_freed, RC)
{
	BOTH_TYPES(mw) {
		struct link l = bound_link(mw, REMOTE);
		DENIED(ibv_dereg_mr(region));
		DONE(l, through(mw->rkey, 0, 1));
		struct ibv_mw *freed = mw;
		mw = memcpy(MADE(malloc(sizeof *mw)), freed, sizeof *mw);
		OK(ibv_dealloc_mw(freed));
		GIVES(l, through(mw->rkey, 0, 2), IBV_WC_REM_ACCESS_ERR);
	}
	OK(ibv_dereg_mr(region));
}

CASE(binding_type_1_again_revokes_the_old_key, RC)
{
	struct ibv_mw *mw = new_window(1);
	struct link l = bound_link(mw, REMOTE);
	uint32_t old = mw->rkey;
	DONE(l, through(old, 0, 1));
	struct link other = bound_link(mw, REMOTE);
	DONE(l, through(mw->rkey, 0, 2)); /* type 1 serves the whole domain */
	GIVES(l, through(old, 0, 3), IBV_WC_REM_ACCESS_ERR);

	struct ibv_mw_bind_info nothing = view(0);
	nothing.length = 0;
	CHECK(bind_to(other, mw, nothing), "cannot unbind");
	GIVES(other, through(mw->rkey, 0, 3), IBV_WC_REM_ACCESS_ERR);
	OK(ibv_dereg_mr(region));
}

CASE(type_2_serves_only_its_queue_pair, RC)
{
	struct ibv_mw *mw = new_window(2);
	struct link l = bound_link(mw, REMOTE), other = new_link();
	GIVES(other, through(mw->rkey, 0, 1), IBV_WC_REM_ACCESS_ERR);
	DONE(l, through(mw->rkey, 0, 2));
	CHECK(!bind_to(l, mw, view(REMOTE)), "a bound window was bound again");
}

CASE(type_2_may_be_zero_based, RC)
{
	struct ibv_mw *mw = new_window(2);
	struct link l = bound_link(mw, REMOTE | IBV_ACCESS_ZERO_BASED);
	DONE(l, write_to(8, mw->rkey, 56, 1));
	CHECK(all_are(region->addr, 72, 0) && all_are(region->addr + 72, 56, 1), "the write landed elsewhere");
}

CASE(a_local_invalidation_frees_type_2_for_another_bind, RC)
{
	struct ibv_mw *mw = new_window(2);
	struct link l = bound_link(mw, REMOTE);
	uint32_t old = mw->rkey;
	DONE(l, through(old, 0, 1));
	OK(post(l.b, invalidation(IBV_WR_LOCAL_INV, old)));
	SAME(EXPECT(l.bcq, IBV_WC_SUCCESS).opcode, IBV_WC_LOCAL_INV);
	CHECK(bind_to(l, mw, view(REMOTE)), "cannot bind again");
	DONE(l, through(mw->rkey, 0, 2));
	GIVES(l, through(old, 0, 3), IBV_WC_REM_ACCESS_ERR);
}

CASE(only_type_2_can_be_invalidated, RC)
{
	struct ibv_mw *mw = new_window(1);
	bound_link(mw, REMOTE);
	const uint32_t keys[] = { mw->rkey, region->rkey, region->rkey ^ 0x55555500 };
	for (size_t i = 0; i < COUNT(keys); i++) {
		struct link local = new_link(), remote = new_link();
		REJECTED(local, invalidation(IBV_WR_LOCAL_INV, keys[i]));
		OK(receive(remote, 0, NOTHING));
		REJECTED(remote, invalidation(IBV_WR_SEND_WITH_INV, keys[i]));
	}
	struct link l = new_link();
	DONE(l, through(mw->rkey, 0, 1));
}

CASE(another_process_uses_a_window_and_then_closes_it, RC)
{
	split();
	struct ibv_mw *mw = new_window(2);
	struct link l = crossed_link();
	CHECK(bind_to(l, mw, view(REMOTE)), "cannot bind");
	OK(receive(l, 0, NOTHING));
	uint64_t addr = swap(view(0).addr), rkey = swap(mw->rkey);
	DONE(l, write_to(addr, rkey, 64, 1));
	DONE(l, invalidation(IBV_WR_SEND_WITH_INV, rkey));
	struct ibv_wc wc = EXPECT(l.bcq, IBV_WC_SUCCESS);
	CHECK((wc.wc_flags & IBV_WC_WITH_INV) && wc.invalidated_rkey == mw->rkey, "the completion does not name the key");
	GIVES(l, write_to(addr, rkey, 64, 2), IBV_WC_REM_ACCESS_ERR);
	meet();
	CHECK(all_are(region->addr + 64, 64, 1), "wrong bytes");
	OK(ibv_dereg_mr(region));
	join();
}

/* The man page promises this order, so that a key may be sent right behind its bind. */
CASE(a_message_follows_the_unsignaled_bind_before_it, RC, UC)
{
	send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND;
	struct ibv_mw *mw = new_window(2);
	struct link l = new_link(), back = reversed(l);
	struct ibv_qp_ex *qp = MADE(ibv_qp_to_qp_ex(l.a));
	struct ibv_mw_bind_info info = view(REMOTE);
	uint32_t rkey = ibv_inc_rkey(mw->rkey);
	OK(receive(l, 0, NOTHING));
	ibv_wr_start(qp);
	qp->wr_flags = 0;
	ibv_wr_bind_mw(qp, mw, rkey, &info);
	OK(ibv_wr_complete(qp));
	OK(post_on(l, message(&NOTHING)));
	EXPECT(l.bcq, IBV_WC_SUCCESS);
	DONE(back, through(rkey, 0, 1));
	CHECK(become(region->addr + 64, 64, 1), "the write did not land");
	SAME(EXPECT(l.acq, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
}

CASE(a_window_counts_from_its_regions_iova, RC)
{
	BOTH_TYPES(mw) {
		struct link l = new_link();
		struct ibv_mr *mr = MADE(ibv_reg_mr_iova(pd, region->addr, PAGE, 0x10000, FULL | IBV_ACCESS_MW_BIND));
		CHECK(bind_to(l, mw, (struct ibv_mw_bind_info){ mr, 0x10040, 64, REMOTE }), "cannot bind");
		DONE(l, write_to(0x10040, mw->rkey, 64, mw->type));
		CHECK(all_are(region->addr + 64, 64, mw->type), "the write landed elsewhere");
		CHECK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_READ),
		      "a region was re-registered under its window");
	}
}

CASE(type_2_does_not_pass_to_a_queue_pair_that_gets_the_old_number, RC)
{
	struct ibv_mw *mw = new_window(2);
	struct link l = bound_link(mw, REMOTE);
	uint32_t number = l.b->qp_num;
	if (ibv_destroy_qp(l.b))
		return; /* type 2A holds its queue pair */
	/* A card may take longer than this to use the number again. */
	l.a = new_sender(l.acq);
	for (int tries = 0; l.b = new_qp(IBV_QPT_RC, l.bcq), l.b->qp_num != number && tries < 5000; tries++)
		OK(ibv_destroy_qp(l.b));
	CHECK(l.b->qp_num == number || strcmp(ibv_get_device_name(ctx->device), "soft0"), "the number never came back");
	connected(l);
	GIVES(l, through(mw->rkey, 0, 1), IBV_WC_REM_ACCESS_ERR);
	CHECK(all_are(region->addr, PAGE, 0), "the region changed");
	OK(ibv_dealloc_mw(mw));
	OK(ibv_dereg_mr(region));
}
