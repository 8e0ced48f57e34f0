/* Several software devices, and what sysfs says of them. */
#include "peer.h"
#include <rdma/rdma_cma.h>

#define DEVICES 3

/* Makes the harness work on another device. */
static void use(const char *name)
{
	setenv("CASE_DEVICE", name, 1);
	gid_index = -1, gid = (union ibv_gid){ 0 };
	setup();
}

static void setup_several(void)
{
	setenv("ANYVERBS_DEVICES", "3", 1);
	setup_soft0();
}

static const char *sysfs(const char *device, const char *file)
{
	static char path[256], text[64];
	sprintf(path, "/sys/class/infiniband/%s/ports/1/%s", device, file);
	FILE *stream = MADE(fopen(path, "r"));
	MADE(fgets(text, sizeof text, stream));
	fclose(stream);
	return text;
}

CASE(a_message_goes_from_one_device_to_another, RC, UC, UD)
{
	setup_several();
	use("soft2");
	struct link l = { .bcq = new_cq() };
	l.b = new_qp(transport, l.bcq), l.target = l.b->qp_num;
	struct ibv_sge *dst = bytes(header() + 64, 0);
	union ibv_gid far = gid;
	uint64_t far_guid = dev.node_guid;
	use("soft1");
	CHECK(memcmp(&far, &gid, sizeof gid) && far_guid != dev.node_guid, "the devices are alike");
	l.a = new_qp(transport, l.acq = new_cq());
	connect_qp(l.b, l.a->qp_num);
	conn.ah_attr.grh.dgid = far;
	connect_qp(l.a, l.b->qp_num);
	l.ah = MADE(ibv_create_ah(pd, &conn.ah_attr));
	OK(receive(l, 0, *dst));
	DONE(l, message(bytes(64, 7)));
	check_received(l, dst, 7);
}

static struct rdma_cm_id *next_id(struct rdma_event_channel *channel, enum rdma_cm_event_type kind)
{
	struct rdma_cm_event *event;
	OK(rdma_get_cm_event(channel, &event));
	SAME(event->event, kind);
	struct rdma_cm_id *id = event->id;
	OK(rdma_ack_cm_event(event));
	return id;
}

CASE(an_id_is_on_the_device_that_has_its_address)
{
	setup_several();
	int count;
	struct ibv_context **contexts = MADE(rdma_get_devices(&count));
	SAME(count, DEVICES);
	struct rdma_event_channel *near = MADE(rdma_create_event_channel()), *far = MADE(rdma_create_event_channel());
	struct rdma_cm_id *listener, *client, *server;
	struct sockaddr_in from = { .sin_family = AF_INET }, to = from;
	OK(rdma_create_id(far, &listener, NULL, RDMA_PS_TCP));
	OK(rdma_bind_addr(listener, (struct sockaddr *)&to));
	OK(rdma_listen(listener, 0));
	to.sin_port = rdma_get_src_port(listener);
	for (int i = 0; i < DEVICES; i++) {
		int other = (i + 1) % DEVICES;
		from.sin_addr.s_addr = htobe32(INADDR_LOOPBACK + i), to.sin_addr.s_addr = htobe32(INADDR_LOOPBACK + other);
		OK(rdma_create_id(near, &client, NULL, RDMA_PS_TCP));
		OK(rdma_resolve_addr(client, (struct sockaddr *)&from, (struct sockaddr *)&to, WAIT_MS));
		OK(rdma_resolve_route(next_id(near, RDMA_CM_EVENT_ADDR_RESOLVED), WAIT_MS));
		next_id(near, RDMA_CM_EVENT_ROUTE_RESOLVED);
		OK(rdma_create_qp(client, NULL, &(struct ibv_qp_init_attr){ .cap = caps, .qp_type = IBV_QPT_RC }));
		OK(rdma_connect(client, NULL));
		server = next_id(far, RDMA_CM_EVENT_CONNECT_REQUEST);
		CHECK(client->verbs == contexts[i] && server->verbs == contexts[other], "an id is on another device");
		OK(rdma_create_qp(server, NULL, &(struct ibv_qp_init_attr){ .cap = caps, .qp_type = IBV_QPT_RC }));
		OK(rdma_accept(server, NULL));
		next_id(near, RDMA_CM_EVENT_ESTABLISHED);
		next_id(far, RDMA_CM_EVENT_ESTABLISHED);
		struct link l = { .a = client->qp, .acq = client->send_cq };
		DONE(l, one_sided(IBV_WR_RDMA_WRITE, NULL, 0, 0));
	}
	rdma_free_devices(contexts);
}

CASE(a_fault_that_names_a_device_shows_there_alone)
{
	setenv("ANYVERBS_FAULT", "soft1:port-down=100ms", 1);
	setup_several();
	struct ibv_context *first = ctx;
	CHECK(!strcmp(sysfs("soft1", "state"), "4: ACTIVE\n"), "a device that is not open is down");
	use("soft1");
	CHECK(readable(ctx->async_fd, WAIT_MS) && !readable(first->async_fd, 0), "the event is not soft1's");
	CHECK(!strcmp(sysfs("soft1", "state"), "1: DOWN\n"), "sysfs does not follow the fault");
	CHECK(!strcmp(sysfs("soft0", "state"), "4: ACTIVE\n"), "soft0 is down too");
}

CASE(port_counters_include_other_processes_that_run_or_have_ended)
{
	static const struct { const char *device, *file; long step; } counters[] = {
		{ "soft2", "counters/port_xmit_data", 16 }, { "soft2", "counters/port_rcv_data", 16 },
		{ "soft2", "hw_counters/sent_pkts", 1 }, { "soft2", "hw_counters/rdma_recvs", 1 },
		{ "soft2", "hw_counters/send_err", 0 }, { "soft1", "counters/port_xmit_data", 0 },
	};
	long before[COUNT(counters)];
	setup_several();
	for (size_t i = 0; i < COUNT(counters); i++)
		before[i] = atol(sysfs(counters[i].device, counters[i].file));
	if (split()) {
		use("soft2");
		struct link l = new_link();
		check_carries(l);
		meet(), meet();
		check_carries(l);
		join();
	}
	meet();
	for (int messages = 1; messages <= 2; messages++) {
		for (size_t i = 0; i < COUNT(counters); i++)
			SAME(atol(sysfs(counters[i].device, counters[i].file)) - before[i], messages * counters[i].step);
		if (messages == 1)
			meet(), join();
	}
}

CASE(a_failed_send_is_counted_by_its_cause)
{
	setup_soft0();
	static const char *const files[] = { "hw_counters/rcvd_rnr_err", "hw_counters/send_rnr_err",
		"hw_counters/retry_rnr_exceeded_err" };
	long before[COUNT(files)];
	for (size_t i = 0; i < COUNT(files); i++)
		before[i] = atol(sysfs("soft0", files[i]));
	conn.rnr_retry = 0;
	struct link l = new_link();
	GIVES(l, message(bytes(64, 1)), IBV_WC_RNR_RETRY_EXC_ERR);
	for (size_t i = 0; i < COUNT(files); i++)
		CHECK(atol(sysfs("soft0", files[i])) > before[i], "%s has not grown", files[i]);
}
