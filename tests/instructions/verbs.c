/* verbs classic|wr|srq|ud ROUNDS MESSAGES: the work that `cargo xtask instructions` counts.
 * A message is a signaled 8-byte inline SEND, with its receive, both completions and the repost.
 * One thread drives both ends, so callgrind counts all of the work and no waiting. */
#include "../c/common.h"

#define DEPTH 128
#define SIZE 8
#define GRH 40

struct end {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qp_ex; /* if it posts with ibv_wr_* */
	struct ibv_srq *srq;
	struct ibv_send_wr send;
};

static struct end ends[2];
static struct ibv_recv_wr receive;
static uint64_t *payload;

static inline void post_receive(struct end *end)
{
	struct ibv_recv_wr *bad;
	OK(end->srq ? ibv_post_srq_recv(end->srq, &receive, &bad) : ibv_post_recv(end->qp, &receive, &bad));
}

static inline void post_send(struct end *end)
{
	if (end->qp_ex) {
		ibv_wr_start(end->qp_ex);
		end->qp_ex->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(end->qp_ex);
		ibv_wr_set_inline_data(end->qp_ex, payload, SIZE);
		OK(ibv_wr_complete(end->qp_ex));
	} else {
		struct ibv_send_wr *bad;
		OK(ibv_post_send(end->qp, &end->send, &bad));
	}
}

/* Callgrind counts this function by its name. Returns the last receive's completion. */
__attribute__((noipa)) struct ibv_wc counted_round(long messages)
{
	struct ibv_wc wc = { 0 };
	for (long i = 0; i < messages; i++) {
		struct end *from = &ends[i & 1], *to = &ends[~i & 1];
		post_send(from);
		while (!ibv_poll_cq(to->cq, 1, &wc) || wc.opcode != IBV_WC_RECV)
			;
		post_receive(to);
	}
	return wc;
}

static void create(struct end *end, enum ibv_qp_type type, int has_wr, int has_srq)
{
	struct ibv_srq_init_attr shared = { .attr = { .max_wr = DEPTH, .max_sge = 1 } };
	end->cq = new_cq();
	end->srq = has_srq ? MADE(ibv_create_srq(pd, &shared)) : NULL;
	struct ibv_qp_init_attr_ex init = {
		.send_cq = end->cq, .recv_cq = end->cq, .srq = end->srq, .cap = caps, .qp_type = type, .pd = pd,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (has_wr ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0),
		.send_ops_flags = has_wr ? IBV_QP_EX_WITH_SEND : 0,
	};
	end->qp = MADE(ibv_create_qp_ex(ctx, &init));
	end->qp_ex = has_wr ? MADE(ibv_qp_to_qp_ex(end->qp)) : NULL;
}

int main(int argc, char **argv)
{
	CHECK(argc == 4, "usage: verbs classic|wr|srq|ud ROUNDS MESSAGES");
	int has_wr = !strcmp(argv[1], "wr"), has_srq = !strcmp(argv[1], "srq"), is_ud = !strcmp(argv[1], "ud");
	CHECK(has_wr || has_srq || is_ud || !strcmp(argv[1], "classic"), "there is no mode %s", argv[1]);
	setup();
	alarm(0); /* The task has its own time limit, which allows for callgrind. */

	caps.max_send_wr = caps.max_recv_wr = DEPTH;
	caps.max_inline_data = 64;
	for (int i = 0; i < 2; i++)
		create(&ends[i], is_ud ? IBV_QPT_UD : IBV_QPT_RC, has_wr, has_srq);
	struct ibv_mr *mr = new_mr(4096, 0, FULL);
	struct ibv_sge target = span(mr, 0, 128), source = span(mr, 256, SIZE);
	payload = (uint64_t *)source.addr;
	receive = (struct ibv_recv_wr){ .sg_list = &target, .num_sge = 1 };
	for (int i = 0; i < 2; i++) {
		struct end *end = &ends[i];
		uint32_t peer = ends[!i].qp->qp_num;
		connect_qp(end->qp, peer);
		end->send = request(IBV_WR_SEND, &source, 0, 0);
		end->send.send_flags |= IBV_SEND_INLINE;
		if (is_ud) {
			end->send.wr.ud.ah = MADE(ibv_create_ah(pd, &conn.ah_attr));
			end->send.wr.ud.remote_qpn = peer;
			end->send.wr.ud.remote_qkey = QKEY;
		}
		for (int posted = 0; posted < DEPTH / 2; posted++)
			post_receive(end);
	}

	uint32_t offset = is_ud ? GRH : 0;
	for (long round = 1; round <= atol(argv[2]); round++) {
		*payload = 0x0101010101010101 * round;
		struct ibv_wc wc = counted_round(atol(argv[3]));
		CHECK(wc.status == IBV_WC_SUCCESS, "got '%s'", ibv_wc_status_str(wc.status));
		CHECK(wc.byte_len == offset + SIZE && !memcmp((char *)mr->addr + offset, payload, SIZE),
		      "the message arrived changed");
	}
}
