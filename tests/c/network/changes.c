/* A host whose addresses and links change while the device is open. The cases make the changes
 * themselves, so they run only on a test's own host, whose link is wire0. */
#include "hosts.h"
#include <rdma/rdma_cma.h>

#define IP(arguments) OK(system("PATH=/usr/sbin:/usr/bin:/sbin:/bin ip " arguments))
#define PORT_EVENT(kind, number) CHECK(event_comes(IBV_EVENT_##kind, (void *)number, WAIT_MS), "no " #kind " for port " #number)
#define FIRST "192.0.2.77"
#define SECOND "192.0.2.78"

static void setup_own_host(void)
{
	setup();
	use_own_address();
}

static struct ibv_port_attr port_now(struct ibv_context *context, int number)
{
	struct ibv_port_attr attr;
	OK(ibv_query_port(context, number, &attr));
	return attr;
}

static int index_of(struct ibv_context *context, const char *address)
{
	union ibv_gid wanted = gid_of(address), found;
	for (int i = 0; i < port_now(context, PORT).gid_tbl_len; i++) {
		OK(ibv_query_gid(context, PORT, i, &found));
		if (!memcmp(&found, &wanted, sizeof found))
			return i;
	}
	return -1;
}

/* Waits for the event after which the table has the address, or lacks it. */
static int await_gid(const char *address, int is_wanted)
{
	do
		PORT_EVENT(GID_CHANGE, 1);
	while ((index_of(ctx, address) >= 0) != is_wanted);
	return index_of(ctx, address);
}

/* Returns the errno. */
static int bind_to(struct rdma_cm_id *id, const char *address)
{
	struct sockaddr_in own = { .sin_family = AF_INET, .sin_addr = { inet_addr(address) } };
	return rdma_bind_addr(id, (struct sockaddr *)&own) ? errno : 0;
}

CASE(an_added_address_becomes_a_gid_and_can_be_bound)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(MADE(rdma_create_event_channel()), &id, NULL, RDMA_PS_TCP));
	setup_own_host();
	int loopback = index_of(ctx, "127.0.0.1");
	SAME(bind_to(id, FIRST), EADDRNOTAVAIL);
	IP("address add " FIRST "/24 dev wire0");
	int added = await_gid(FIRST, 1);
	SAME(index_of(ctx, setting("CASE_ADDRESS")), gid_index);
	SAME(index_of(ctx, "127.0.0.1"), loopback);
	SAME(index_of(MADE(ibv_open_device(ctx->device)), FIRST), added);
	OK(bind_to(id, FIRST));

	conn.ah_attr.grh.sgid_index = added, conn.ah_attr.grh.dgid = gid_of(FIRST);
	check_carries(new_link());
}

CASE(a_removed_address_leaves_an_empty_entry)
{
	setup_own_host();
	IP("address add " FIRST "/24 dev wire0");
	int first = await_gid(FIRST, 1);
	IP("address add " SECOND "/24 dev wire0");
	int second = await_gid(SECOND, 1);
	IP("address del " FIRST "/24 dev wire0");
	await_gid(FIRST, 0);
	SAME(index_of(ctx, SECOND), second);

	union ibv_gid empty = gid;
	OK(ibv_query_gid(ctx, PORT, first, &empty));
	CHECK(all_are(&empty, sizeof empty, 0), "the entry is not zero");
	struct ibv_gid_entry entries[16];
	SAME(ibv_query_gid_ex(ctx, PORT, first, entries, 0), ENODATA);
	ssize_t count = ibv_query_gid_table(ctx, entries, COUNT(entries), 0);
	CHECK(count > 0, "the table is empty");
	while (count--)
		CHECK((int)entries[count].gid_index != first, "the table lists the entry");
	char path[80], text[80];
	sprintf(path, "/sys/class/infiniband/soft0/ports/1/gids/%d", first);
	MADE(fgets(text, sizeof text, MADE(fopen(path, "r"))));
	CHECK(!strcmp(text, "0000:0000:0000:0000:0000:0000:0000:0000\n"), "%s has %s", path, text);
	conn.ah_attr.grh.sgid_index = first;
	NOT_MADE(ibv_create_ah(pd, &conn.ah_attr), ENODATA);

	IP("address add " FIRST "/24 dev wire0");
	SAME(await_gid(FIRST, 1), first);
}

CASE(the_port_follows_its_link_and_shared_memory_goes_on)
{
	setup_own_host();
	struct link l = new_link();
	SAME(port.state, IBV_PORT_ACTIVE);
	IP("link set wire0 down");
	PORT_EVENT(PORT_ERR, 1);
	SAME(port_now(ctx, PORT).state, IBV_PORT_DOWN);
	check_carries(l);
	IP("link set lo down");
	IP("link set wire0 up");
	PORT_EVENT(PORT_ACTIVE, 1);
	SAME(port_now(ctx, PORT).state, IBV_PORT_ACTIVE);
	check_carries(l);
	check_carries(new_link());
}

CASE(a_new_connection_can_use_a_new_mtu)
{
	setup_own_host();
	SAME(port.active_mtu, IBV_MTU_1024);
	IP("link set wire0 mtu 9000");
	/* An MTU has no event, but a later change has. */
	IP("address add " FIRST "/24 dev wire0");
	await_gid(FIRST, 1);
	conn.path_mtu = port_now(ctx, PORT).active_mtu;
	SAME(conn.path_mtu, IBV_MTU_4096);
	conn.ah_attr.grh.dgid = gid_of(SECOND);
	connect_qp(new_qp(IBV_QPT_RC, new_cq()), 2);
}

/* Both hosts call this. The server has posted `dst`. */
static void check_client_is_heard(struct link l, struct ibv_sge *dst)
{
	meet();
	if (is_client)
		DONE(l, message(bytes(64, 7)));
	else
		check_received(l, dst, 7);
	meet();
}

/* On two hosts. */
CASE(a_datagram_reaches_an_added_address, UD)
{
	setup_hosts();
	conn.ah_attr.grh.dgid = gid_of(FIRST);
	struct link l = crossed_link();
	struct ibv_sge *dst = expect_message(l, 0);
	if (!is_client) {
		IP("address add " FIRST "/24 dev wire0");
		await_gid(FIRST, 1);
	}
	check_client_is_heard(l, dst);
}

static struct rdma_cm_id *await_cm(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event;
	OK(rdma_get_cm_event(channel, &event));
	CHECK(event->event == kind, "got %s (%d), want %s", rdma_event_str(event->event), event->status, rdma_event_str(kind));
	struct rdma_cm_id *id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

/* On two hosts with two links, of which CASE_ADDRESS is on the second. */
static void connect_on_second_link(const char *listening_address)
{
	setup();
	alarm(0);
	find_peer();
	struct rdma_event_channel *channel = MADE(rdma_create_event_channel());
	struct sockaddr_in server = { .sin_family = AF_INET, .sin_port = htons(meeting_port),
		.sin_addr = { inet_addr(is_client ? arguments[5] : listening_address) } };
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	if (is_client) {
		OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&server, WAIT_MS));
		await_cm(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
		OK(rdma_resolve_route(id, WAIT_MS));
		await_cm(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
		meet();
	} else {
		OK(rdma_bind_addr(id, (struct sockaddr *)&server));
		SAME(id->port_num, server.sin_addr.s_addr ? 2 : 0);
		OK(rdma_listen(id, 1));
		meet();
		id = await_cm(channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	}
	SAME(id->port_num, 2);
	SAME(id->route.addr.src_sin.sin_addr.s_addr, inet_addr(setting("CASE_ADDRESS")));

	ctx = id->verbs, pd = id->pd;
	struct ibv_cq *cq = new_cq();
	struct ibv_qp_init_attr init = { .send_cq = cq, .recv_cq = cq, .cap = caps, .qp_type = IBV_QPT_RC };
	OK(rdma_create_qp(id, pd, &init));
	struct rdma_conn_param param = { .retry_count = 7, .rnr_retry_count = 7 };
	OK(is_client ? rdma_connect(id, &param) : rdma_accept(id, &param));
	await_cm(channel, RDMA_CM_EVENT_ESTABLISHED);
	struct ibv_qp_attr attr;
	OK(ibv_query_qp(id->qp, &attr, IBV_QP_PORT | IBV_QP_AV, &init));
	CHECK(attr.port_num == 2 && attr.ah_attr.port_num == 2, "the queue pair is on port %d", attr.port_num);

	/* The server sees its carrier go. */
	if (is_client)
		IP("link set wire0 down");
	PORT_EVENT(PORT_ERR, 1);
	SAME(port_now(ctx, 2).state, IBV_PORT_ACTIVE);
	struct link l = { .a = id->qp, .b = id->qp, .acq = cq, .bcq = cq };
	struct ibv_sge *dst = expect_message(l, 0);
	check_client_is_heard(l, dst);
}

CASE(a_connection_on_the_second_link_outlives_the_first, RC)
{
	connect_on_second_link(setting("CASE_ADDRESS"));
}

CASE(a_wildcard_listener_answers_on_the_second_link, RC)
{
	connect_on_second_link("0.0.0.0");
}
