/* Bulk traffic on many RC connections through librdmacm, of which every byte is checked.
 *   flow serve ADDRESS PORT
 *   flow write|read|send ADDRESS PORT SECONDS CONNECTIONS SIZE [TIMEOUT]
 * The client keeps DEPTH messages posted on each connection for SECONDS, and then waits for the rest.
 * Both sides sleep on a completion channel. */
#include "../common.h"
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>

#define DEPTH 16
#define RECEIVES (2 * DEPTH)
/* A WRITE has immediate data, so it takes a receive, which the server posts again once it has checked the bytes.
 * The next WRITE may land before it finds that there is no receive, so it needs one more slot. */
#define SERVER_SLOTS (RECEIVES + 1)
/* How long after SECONDS a connection may still have made no progress. */
#define STARVED_MS 20000

/* The private data of a request, and of its reply. */
struct plan { uint32_t op, size, connections, index; };
struct region { uint64_t addr, rkey; };

struct connection {
	struct rdma_cm_id *id;
	struct ibv_mr *own, remote;
	uint32_t posted, completed;
	int has_progressed;
};

static struct plan plan;
static struct connection *connections;
static struct rdma_event_channel *events;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct rdma_conn_param param = {
	.responder_resources = DEPTH, .initiator_depth = DEPTH, .retry_count = 7, .rnr_retry_count = 7 /* forever */,
};

/* No two words are alike, even in other messages or on other connections. */
static uint64_t word(uint64_t index, uint64_t message, uint64_t offset)
{
	return (index << 52 | message << 22 | offset) * 0x9e3779b97f4a7c15 + 1;
}

static struct ibv_sge slot(uint32_t index, uint32_t number)
{
	return span(connections[index].own, (size_t)number * plan.size, plan.size);
}

static void fill(struct ibv_sge sge, uint32_t index, uint32_t message)
{
	for (uint64_t i = 0, *words = (void *)sge.addr; i < sge.length / 8; i++)
		words[i] = word(index, message, i);
}

static void verify(struct ibv_sge sge, uint32_t index, uint32_t message)
{
	for (uint64_t i = 0, *words = (void *)sge.addr; i < sge.length / 8; i++)
		CHECK(words[i] == word(index, message, i), "word %lu of message %u on connection %u is wrong", i, message, index);
}

static struct rdma_cm_event *next_event(void)
{
	struct rdma_cm_event *event;
	OK(rdma_get_cm_event(events, &event));
	return event;
}

static struct rdma_cm_event *expect_event(struct rdma_cm_event *event, enum rdma_cm_event_type type)
{
	CHECK(event->event == type, "got %s (%d), want %s", rdma_event_str(event->event), event->status, rdma_event_str(type));
	return event;
}

static void pass_event(enum rdma_cm_event_type type)
{
	OK(rdma_ack_cm_event(expect_event(next_event(), type)));
}

static void add_connection(uint32_t index, struct rdma_cm_id *id, int slots)
{
	if (!connections) {
		connections = MADE(calloc(plan.connections, sizeof *connections));
		pd = MADE(ibv_alloc_pd(id->verbs));
		channel = MADE(ibv_create_comp_channel(id->verbs));
		cq = MADE(ibv_create_cq(id->verbs, plan.connections * RECEIVES, NULL, channel, 0));
	}
	caps.max_send_wr = DEPTH, caps.max_recv_wr = RECEIVES;
	OK(rdma_create_qp(id, pd, &(struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .cap = caps, .qp_type = IBV_QPT_RC }));
	connections[index] = (struct connection){ .id = id, .own = new_mr((size_t)slots * plan.size, 0, FULL) };
}

/* Whoever starts the program limits its time. */
static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc;
	int polled;
	while (!(polled = ibv_poll_cq(cq, 1, &wc))) {
		OK(ibv_req_notify_cq(cq, 0));
		if ((polled = ibv_poll_cq(cq, 1, &wc)))
			break;
		OK(ibv_get_cq_event(channel, &(struct ibv_cq *){ NULL }, &(void *){ NULL }));
		ibv_ack_cq_events(cq, 1);
	}
	CHECK(polled > 0, "ibv_poll_cq returned %d", polled);
	CHECK(!wc.status, "connection %lu died of '%s' after %u messages", wc.wr_id, ibv_wc_status_str(wc.status),
	      connections[wc.wr_id].completed);
	return wc;
}

static void post_receive(uint32_t index)
{
	struct connection *c = &connections[index];
	OK(post_recv(c->id->qp, index, slot(index, c->posted++ % SERVER_SLOTS)));
}

static void accept_request(struct rdma_cm_event *event)
{
	memcpy(&plan, event->param.conn.private_data, sizeof plan);
	add_connection(plan.index, event->id, SERVER_SLOTS);
	for (int i = 0; i < SERVER_SLOTS && plan.op == IBV_WR_RDMA_READ; i++)
		fill(slot(plan.index, i), plan.index, i);
	for (int i = 0; i < RECEIVES; i++)
		post_receive(plan.index);
	struct ibv_mr *own = connections[plan.index].own;
	struct region region = { (uintptr_t)own->addr, own->rkey };
	param.private_data = &region, param.private_data_len = sizeof region;
	OK(rdma_accept(event->id, &param));
	/* librdmacm's 655 ms would be most of a run. */
	OK(ibv_modify_qp(event->id->qp, &(struct ibv_qp_attr){ .min_rnr_timer = conn.min_rnr_timer }, IBV_QP_MIN_RNR_TIMER));
}

static void accept_all(struct sockaddr *address)
{
	struct rdma_cm_id *listener;
	OK(rdma_create_id(events, &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, address));
	OK(rdma_listen(listener, 16));
	for (uint32_t established = 0; !connections || established < plan.connections;) {
		struct rdma_cm_event *event = next_event();
		if (event->event == RDMA_CM_EVENT_CONNECT_REQUEST)
			accept_request(event);
		else
			expect_event(event, RDMA_CM_EVENT_ESTABLISHED), established++;
		OK(rdma_ack_cm_event(event));
	}
}

/* Each connection ends with an empty SEND, whose immediate data counts the WRITEs or SENDs before it. */
static void serve(void)
{
	for (uint32_t ended = 0; ended < plan.connections;) {
		struct ibv_wc wc = next_completion();
		struct connection *c = &connections[wc.wr_id];
		if (!wc.byte_len) {
			CHECK(wc.imm_data == c->completed, "%u of %u messages came on connection %lu", c->completed, wc.imm_data, wc.wr_id);
			ended++;
			continue;
		}
		CHECK(wc.byte_len == plan.size, "a message has %u bytes, want %u", wc.byte_len, plan.size);
		verify(slot(wc.wr_id, c->completed % SERVER_SLOTS), wc.wr_id, c->completed);
		c->completed++;
		post_receive(wc.wr_id);
	}
	/* The client may still need an ACK sent again. It disconnects once it has them all. */
	readable(events->fd, WAIT_MS);
}

static void dial(struct sockaddr *address, const char *timeout)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(events, &id, NULL, RDMA_PS_TCP));
	OK(rdma_resolve_addr(id, NULL, address, WAIT_MS));
	pass_event(RDMA_CM_EVENT_ADDR_RESOLVED);
	OK(rdma_resolve_route(id, WAIT_MS));
	pass_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
	if (timeout)
		OK(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ atoi(timeout) }, 1));
	add_connection(plan.index, id, DEPTH);
	param.private_data = &plan, param.private_data_len = sizeof plan;
	OK(rdma_connect(id, &param));
	struct rdma_cm_event *event = expect_event(next_event(), RDMA_CM_EVENT_ESTABLISHED);
	struct region region;
	memcpy(&region, event->param.conn.private_data, sizeof region);
	connections[plan.index].remote = (struct ibv_mr){ .addr = (void *)region.addr, .rkey = region.rkey };
	OK(rdma_ack_cm_event(event));
}

static void post_message(uint32_t index)
{
	struct connection *c = &connections[index];
	struct ibv_sge sge = slot(index, c->posted % DEPTH);
	if (plan.op != IBV_WR_RDMA_READ)
		fill(sge, index, c->posted);
	struct ibv_send_wr wr = request(plan.op, &sge, &c->remote, (size_t)(c->posted++ % SERVER_SLOTS) * plan.size);
	wr.wr_id = index;
	OK(post(c->id->qp, wr));
}

/* Returns the connection's index. */
static uint32_t complete_message(void)
{
	uint32_t index = next_completion().wr_id, message = connections[index].completed++;
	if (plan.op == IBV_WR_RDMA_READ)
		verify(slot(index, message % DEPTH), index, message % SERVER_SLOTS);
	return index;
}

/* A connection makes progress if it completes a message after half of `ms`, while all the others are busy.
 * The run goes on until each has, so a slow machine does not fail. */
static void stream(long long ms)
{
	long long start = now_ms(), messages = plan.connections * DEPTH;
	for (uint32_t i = 0; i < plan.connections * DEPTH; i++)
		post_message(i % plan.connections);
	for (uint32_t starved = plan.connections; starved || now_ms() < start + ms; messages++) {
		CHECK(!starved || now_ms() < start + ms + STARVED_MS, "%u connections make no progress", starved);
		uint32_t index = complete_message();
		if (now_ms() > start + ms / 2 && !connections[index].has_progressed)
			connections[index].has_progressed = 1, starved--;
		post_message(index);
	}
	uint32_t least = UINT32_MAX, most = 0;
	for (struct connection *c = connections; c < connections + plan.connections; c++) {
		least = c->completed < least ? c->completed : least;
		most = c->completed > most ? c->completed : most;
	}
	for (uint32_t i = 0; i < plan.connections * DEPTH; i++)
		complete_message();
	printf("%.1f Mbit/s, %u to %u messages a connection\n", messages * plan.size * 8e-3 / (now_ms() - start), least, most);
}

static void end_all(void)
{
	for (uint32_t i = 0; i < plan.connections; i++) {
		struct ibv_send_wr wr = request(IBV_WR_SEND_WITH_IMM, NULL, NULL, 0);
		wr.wr_id = i, wr.imm_data = plan.op == IBV_WR_RDMA_READ ? 0 : connections[i].completed;
		OK(post(connections[i].id->qp, wr));
	}
	for (uint32_t i = 0; i < plan.connections; i++)
		next_completion();
	OK(rdma_disconnect(connections[0].id));
}

static enum ibv_wr_opcode opcode(const char *verb)
{
	if (!strcmp(verb, "write"))
		return IBV_WR_RDMA_WRITE_WITH_IMM;
	CHECK(!strcmp(verb, "read") || !strcmp(verb, "send"), "%s is not write, read or send", verb);
	return *verb == 'r' ? IBV_WR_RDMA_READ : IBV_WR_SEND;
}

int main(int argc, char **argv)
{
	int is_server = argc == 4 && !strcmp(argv[1], "serve");
	CHECK(is_server || argc == 7 || argc == 8,
	      "usage: flow serve ADDRESS PORT, or flow write|read|send ADDRESS PORT SECONDS CONNECTIONS SIZE [TIMEOUT]");
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(atoi(argv[3])) };
	CHECK(inet_pton(AF_INET, argv[2], &address.sin_addr) > 0, "%s is not an IPv4 address", argv[2]);
	events = MADE(rdma_create_event_channel());
	if (is_server) {
		accept_all((struct sockaddr *)&address);
		serve();
		return 0;
	}
	plan = (struct plan){ .op = opcode(argv[1]), .connections = atoi(argv[5]), .size = atoi(argv[6]) };
	CHECK(plan.connections && plan.size && plan.size % 8 == 0, "give a connection or more, and a size in whole 8-byte words");
	for (; plan.index < plan.connections; plan.index++)
		dial((struct sockaddr *)&address, argv[7]);
	stream(atof(argv[4]) * 1000);
	end_all();
}
