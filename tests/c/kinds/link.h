/* A sender and a receiver of any transport, driven in the same way. */
#pragma once
#include "cases.h"
#include <fcntl.h>

#define GRH 40
#define PAGE 4096
#define NOTHING ((struct ibv_sge){ 0 })

/* `a` sends and completes on `acq`; `b` receives and completes on `bcq`. */
struct link {
	struct ibv_qp *a, *b;
	struct ibv_cq *acq, *bcq;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	uint32_t target; /* the receiver's number for UD, and its SRQ's for XRC */
};

/* What new_link() uses, if a case sets them first. */
static struct ibv_xrcd *xrcd;
static uint64_t send_ops;

static inline int is_reliable(void)
{
	return transport == RC || transport == XRC;
}

/* How many bytes precede the payload in a receive buffer. */
static inline uint32_t header(void)
{
	return transport == UD ? GRH : 0;
}

/* For what libibverbs leaves undefined, and soft0 does not. */
static inline void setup_soft0(void)
{
	setup();
	NEED(!strcmp(ibv_get_device_name(ctx->device), "soft0"), "soft0");
}

static inline int is_over_udp(void)
{
	return !strcmp(getenv("ANYVERBS_TRANSPORT") ?: "", "udp");
}

static inline struct ibv_device_attr_ex extended_attributes(void)
{
	struct ibv_device_attr_ex attr;
	OK(ibv_query_device_ex(ctx, NULL, &attr));
	return attr;
}

static inline struct ibv_xrcd *open_xrcd(int fd, int flags)
{
	return ibv_open_xrcd(ctx, &(struct ibv_xrcd_init_attr){
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, .fd = fd, .oflags = flags });
}

static inline struct ibv_srq *new_srq(uint32_t depth)
{
	NEED(dev.max_srq, "shared receive queues");
	return MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { depth, caps.max_recv_sge, 0 } }));
}

static inline struct ibv_srq *new_xrc_srq(struct ibv_cq *cq, uint32_t *number)
{
	struct ibv_srq *srq = MADE(ibv_create_srq_ex(ctx, &(struct ibv_srq_init_attr_ex){
		.attr = { caps.max_recv_wr, caps.max_recv_sge, 0 }, .srq_type = IBV_SRQT_XRC, .pd = pd, .xrcd = xrcd, .cq = cq,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ }));
	OK(ibv_get_srq_num(srq, number));
	return srq;
}

static inline struct ibv_qp *new_sender(struct ibv_cq *cq)
{
	struct ibv_qp_init_attr_ex init = { .send_cq = cq, .recv_cq = transport == XRC ? NULL : cq, .cap = caps,
		.qp_type = transport, .pd = pd, .send_ops_flags = send_ops,
		.comp_mask = IBV_QP_INIT_ATTR_PD | (send_ops ? IBV_QP_INIT_ATTR_SEND_OPS_FLAGS : 0) };
	struct ibv_qp *qp = OFFERED(ibv_create_qp_ex(ctx, &init), "this kind of queue pair");
	caps.max_send_wr = init.cap.max_send_wr;
	caps.max_send_sge = init.cap.max_send_sge;
	caps.max_inline_data = init.cap.max_inline_data;
	return qp;
}

/* Both ends, still in RESET. */
static inline struct link unconnected_link(struct ibv_cq *acq, struct ibv_cq *bcq)
{
	struct link l = { .acq = acq, .bcq = bcq, .srq = shared_rq };
	if (transport == XRC) {
		xrcd = xrcd ?: OFFERED(open_xrcd(-1, O_CREAT), "XRC");
		l.srq = new_xrc_srq(bcq, &l.target);
		l.b = MADE(ibv_create_qp_ex(ctx, &(struct ibv_qp_init_attr_ex){
			.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd }));
	} else {
		l.b = new_qp(transport, bcq);
		l.target = l.b->qp_num;
	}
	l.a = new_sender(acq);
	if (transport == UD)
		l.ah = MADE(ibv_create_ah(pd, &conn.ah_attr));
	return l;
}

static inline struct link connected(struct link l)
{
	connect_qp(l.a, l.b->qp_num);
	connect_qp(l.b, l.a->qp_num);
	return l;
}

static inline struct link new_link(void)
{
	return connected(unconnected_link(new_cq(), new_cq()));
}

/* The same queue pairs with their parts swapped. Not for XRC. */
static inline struct link reversed(struct link l)
{
	return (struct link){ l.b, l.a, l.bcq, l.acq, NULL, l.ah, l.a->qp_num };
}

static inline void destroy_link(struct link l)
{
	OK(ibv_destroy_qp(l.a));
	OK(ibv_destroy_qp(l.b));
	if (transport == XRC)
		OK(ibv_destroy_srq(l.srq));
	if (l.ah)
		OK(ibv_destroy_ah(l.ah));
	OK(ibv_destroy_cq(l.acq));
	OK(ibv_destroy_cq(l.bcq));
}

/* Adds what the transport needs to find the receiver. */
static inline struct ibv_send_wr addressed(struct link l, struct ibv_send_wr wr)
{
	if (transport == XRC)
		wr.qp_type.xrc.remote_srqn = l.target;
	if (transport == UD) {
		wr.wr.ud.ah = l.ah;
		wr.wr.ud.remote_qpn = l.target;
		wr.wr.ud.remote_qkey = QKEY;
	}
	return wr;
}

static inline int post_on(struct link l, struct ibv_send_wr wr)
{
	return post(l.a, addressed(l, wr));
}

static inline struct ibv_send_wr message(struct ibv_sge *sge)
{
	return request(IBV_WR_SEND, sge->length ? sge : NULL, NULL, 0);
}

/* Posts a request, and returns the status of its completion. */
static inline enum ibv_wc_status outcome(struct link l, struct ibv_send_wr wr)
{
	OK(post_on(l, wr));
	return NEXT(l.acq).status;
}

#define GIVES(l, wr, want) ({ OK(post_on(l, wr)); EXPECT((l).acq, want); })
#define DONE(l, wr) GIVES(l, wr, IBV_WC_SUCCESS)
/* A device may refuse a bad request when it is posted, or fail it later. */
#define REJECTED(l, wr) CHECK(post_on(l, wr) > 0 || NEXT((l).acq).status != IBV_WC_SUCCESS, "%s succeeded", #wr)

static inline int receive_list(struct link l, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return l.srq ? ibv_post_srq_recv(l.srq, wr, bad) : ibv_post_recv(l.b, wr, bad);
}

static inline int receive(struct link l, uint64_t id, struct ibv_sge sge)
{
	struct ibv_recv_wr *bad, wr = { .wr_id = id, .sg_list = &sge, .num_sge = !!sge.length };
	return receive_list(l, &wr, &bad);
}

static inline struct ibv_sge whole(struct ibv_mr *mr)
{
	return span(mr, 0, mr->length);
}

/* Fresh registered bytes. A request may point to them for as long as the case runs. */
static inline struct ibv_sge *bytes(uint32_t len, int fill)
{
	struct ibv_sge *sge = MADE(malloc(sizeof *sge));
	*sge = whole(new_mr(len, fill, IBV_ACCESS_LOCAL_WRITE));
	return sge;
}

static inline uint8_t *at(const struct ibv_sge *sge)
{
	return (uint8_t *)(uintptr_t)sge->addr;
}

/* A one-sided request by address and key, for targets whose address is not their pointer. */
static inline struct ibv_send_wr one_sided(enum ibv_wr_opcode op, struct ibv_sge *sge, uint64_t addr, uint32_t rkey)
{
	return request(op, sge, &(struct ibv_mr){ .rkey = rkey }, addr);
}

static inline struct ibv_send_wr write_to(uint64_t addr, uint32_t rkey, uint32_t len, int fill)
{
	return one_sided(IBV_WR_RDMA_WRITE, bytes(len, fill), addr, rkey);
}

/* Waits for the bytes, as an unreliable write completes before it lands. */
static inline int become(const void *mem, size_t len, uint8_t value)
{
	for (long long end = now_ms() + WAIT_MS; !all_are(mem, len, value); usleep(500))
		if (now_ms() > end)
			return 0;
	return 1;
}

/* Posts a receive for 64 bytes, and returns where they will go. */
static inline struct ibv_sge *expect_message(struct link l, uint64_t id)
{
	struct ibv_sge *dst = bytes(header() + 64, 0);
	OK(receive(l, id, *dst));
	return dst;
}

static inline struct ibv_wc check_received(struct link l, struct ibv_sge *dst, int fill)
{
	struct ibv_wc wc = EXPECT(l.bcq, IBV_WC_SUCCESS);
	SAME(wc.byte_len, dst->length);
	CHECK(all_are(at(dst) + header(), dst->length - header(), fill), "the message is not the one of %d", fill);
	return wc;
}

/* Proves that the link carries a message. */
static inline struct ibv_wc check_carries(struct link l)
{
	struct ibv_sge *dst = expect_message(l, 0);
	DONE(l, message(bytes(64, 0x5a)));
	return check_received(l, dst, 0x5a);
}

/* Waits for an event of one type, passing over others. */
static inline int event_comes(enum ibv_event_type type, void *object, int ms)
{
	while (readable(ctx->async_fd, ms)) {
		struct ibv_async_event event;
		OK(ibv_get_async_event(ctx, &event));
		ibv_ack_async_event(&event);
		if (event.event_type == type)
			return (void *)event.element.qp == object;
	}
	return 0;
}
