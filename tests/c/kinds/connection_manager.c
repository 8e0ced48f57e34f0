/* librdmacm: addresses, connections, datagram services, and calls that must fail.
 * Every id is on the device's own address. */
#include "peer.h"
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <rdma/rsocket.h>
#include <sys/resource.h>

/* For calls that return -1. */
#define FAILS(call, want) ({ errno = 0; SAME(call, -1); CHECK(errno == (want), "%s gave errno %d, want %s", #call, errno, #want); })
#define EVENT(channel, kind) ({ struct rdma_cm_event *v_ = next_event(channel); \
	CHECK(v_->event == RDMA_CM_EVENT_##kind, "got %s (%d), want %s", rdma_event_str(v_->event), v_->status, #kind); v_; })
#define PASS(channel, kind) OK(rdma_ack_cm_event(EVENT(channel, kind)))
#define SA(address) ((struct sockaddr *)(address))

enum { NO_RESOURCES = 3, NO_LISTENER = 8, CONSUMER = 28 };

static struct rdma_event_channel *near, *far;
static struct rdma_cm_id *listener, *client, *server;
static struct sockaddr_in own;

static int is_readable(struct rdma_event_channel *channel, int ms)
{
	return poll(&(struct pollfd){ .fd = channel->fd, .events = POLLIN }, 1, ms);
}

static struct rdma_cm_event *next_event(struct rdma_event_channel *channel)
{
	struct rdma_cm_event *event;
	CHECK(is_readable(channel, WAIT_MS), "no event");
	OK(rdma_get_cm_event(channel, &event));
	return event;
}

/* The client's events come to `near`, and the server's to `far`. */
static void open_channels(void)
{
	setup();
	own = (struct sockaddr_in){ .sin_family = AF_INET };
	memcpy(&own.sin_addr, gid.raw + 12, 4);
	near = MADE(rdma_create_event_channel());
	far = MADE(rdma_create_event_channel());
}

static struct rdma_cm_id *new_id(struct rdma_event_channel *channel)
{
	struct rdma_cm_id *id;
	OK(rdma_create_id(channel, &id, &listener, transport == UD ? RDMA_PS_UDP : RDMA_PS_TCP));
	return id;
}

static void start_listening(int backlog)
{
	listener = new_id(far);
	OK(rdma_bind_addr(listener, SA(&own)));
	OK(rdma_listen(listener, backlog));
	own.sin_port = rdma_get_src_port(listener);
}

static struct ibv_qp_init_attr *sizes(struct rdma_cm_id *id)
{
	static struct ibv_qp_init_attr init;
	init = (struct ibv_qp_init_attr){ .cap = caps, .qp_type = id ? id->qp_type : IBV_QPT_RC, .sq_sig_all = 1 };
	return &init;
}

static struct rdma_cm_id *routed_to(void *address)
{
	struct rdma_cm_id *id = new_id(near);
	OK(rdma_resolve_addr(id, NULL, address, WAIT_MS));
	PASS(near, ADDR_RESOLVED);
	OK(rdma_resolve_route(id, WAIT_MS));
	PASS(near, ROUTE_RESOLVED);
	return id;
}

static struct rdma_conn_param *with_data(uint8_t len, int fill)
{
	static struct rdma_conn_param param;
	param = (struct rdma_conn_param){ .private_data = pages(256, fill), .private_data_len = len,
		.responder_resources = 2, .initiator_depth = 1, .retry_count = 6, .rnr_retry_count = 7 };
	return &param;
}

static void ask(void)
{
	client = routed_to(&own);
	OK(rdma_create_qp(client, NULL, sizes(client)));
	OK(rdma_connect(client, with_data(0, 0)));
}

static void take_request(void)
{
	struct rdma_cm_event *event = EVENT(far, CONNECT_REQUEST);
	server = event->id;
	OK(rdma_ack_cm_event(event));
}

static void accept_request(void)
{
	OK(rdma_create_qp(server, NULL, sizes(server)));
	OK(rdma_accept(server, NULL));
}

static void connect_pair(void)
{
	ask();
	take_request();
	accept_request();
	PASS(near, ESTABLISHED);
	PASS(far, ESTABLISHED);
}

static void check_sends(struct rdma_cm_id *from, struct rdma_cm_id *to)
{
	struct ibv_mr *src = MADE(rdma_reg_msgs(from, pages(64, 7), 64)), *dst = MADE(rdma_reg_msgs(to, pages(64, 0), 64));
	struct ibv_wc wc;
	OK(rdma_post_recv(to, NULL, dst->addr, 64, dst));
	OK(rdma_post_send(from, NULL, src->addr, 64, src, 0));
	SAME(rdma_get_recv_comp(to, &wc), 1);
	CHECK(!wc.status && all_are(dst->addr, 64, 7), "the message did not arrive");
}

static void check_status(struct rdma_cm_event *event, int status)
{
	SAME(event->status, status);
	OK(rdma_ack_cm_event(event));
}

CASE(a_connection_carries_its_parameters_and_messages)
{
	open_channels();
	start_listening(0);
	client = routed_to(&own);
	CHECK(client->verbs && client->port_num == PORT && client->route.num_paths == 1, "the route is not filled in");
	CHECK(!memcmp(&client->route.path_rec->dgid, &gid, sizeof gid), "the path leads elsewhere");
	OK(rdma_create_qp(client, NULL, sizes(client)));
	FAILS(rdma_connect(client, with_data(57, 1)), EINVAL);
	client = routed_to(&own);
	OK(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 20 }, 1));
	OK(rdma_create_qp(client, NULL, sizes(client)));
	OK(rdma_connect(client, with_data(56, 1)));

	struct rdma_cm_event *event = EVENT(far, CONNECT_REQUEST);
	struct rdma_conn_param heard = event->param.conn;
	server = event->id;
	CHECK(event->listen_id == listener && server->context == &listener && server->verbs, "the new id is incomplete");
	CHECK(heard.private_data_len == 56 && all_are(heard.private_data, 56, 1), "wrong private data");
	CHECK(heard.responder_resources == 1 && heard.initiator_depth == 2 && heard.retry_count == 6, "wrong parameters");
	SAME(heard.qp_num, client->qp->qp_num);
	SAME(rdma_get_dst_port(server), rdma_get_src_port(client));
	OK(rdma_ack_cm_event(event));
	OK(rdma_create_qp(server, NULL, sizes(server)));
	OK(rdma_accept(server, with_data(196, 2)));
	event = EVENT(near, ESTABLISHED);
	CHECK(all_are(event->param.conn.private_data, 196, 2), "wrong private data");
	OK(rdma_ack_cm_event(event));
	PASS(far, ESTABLISHED);

	struct ibv_qp_attr attr;
	OK(ibv_query_qp(client->qp, &attr, IBV_QP_TIMEOUT, sizes(client)));
	SAME(attr.timeout, 20);
	check_sends(client, server);
	check_sends(server, client);
}

CASE(both_sides_hear_of_a_disconnection)
{
	open_channels();
	start_listening(0);
	connect_pair();
	FAILS(rdma_notify(server, IBV_EVENT_COMM_EST), EISCONN);
	OK(rdma_disconnect(client));
	SAME(state_of(client->qp), IBV_QPS_ERR);
	PASS(far, DISCONNECTED);
	OK(rdma_disconnect(server));
	check_status(EVENT(near, DISCONNECTED), 0);
	connect_pair();
	rdma_destroy_ep(server);
	PASS(near, DISCONNECTED);
}

CASE(a_rejection_carries_private_data)
{
	open_channels();
	start_listening(0);
	ask();
	take_request();
	FAILS(rdma_reject(server, pages(256, 3), 149), EINVAL);
	OK(rdma_reject(server, pages(256, 3), 148));
	struct rdma_cm_event *event = EVENT(near, REJECTED);
	CHECK(all_are(event->param.conn.private_data, 148, 3), "wrong private data");
	check_status(event, CONSUMER);
	SAME(state_of(client->qp), IBV_QPS_ERR);
	FAILS(rdma_accept(server, with_data(0, 0)), EINVAL);
}

CASE(a_listener_that_is_gone_rejects, RC, UD)
{
	open_channels();
	start_listening(0);
	ask();
	CHECK(is_readable(far, WAIT_MS), "no request");
	OK(rdma_destroy_id(listener));
	CHECK(!is_readable(far, 0), "the request outlived its listener");
	check_status(next_event(near), transport == UD ? 2 : CONSUMER);
	ask();
	check_status(transport == UD ? EVENT(near, UNREACHABLE) : EVENT(near, REJECTED), transport == UD ? 1 : NO_LISTENER);
}

CASE(a_request_outlives_its_listener_and_a_slow_program)
{
	open_channels();
	start_listening(0);
	ask();
	take_request();
	OK(rdma_destroy_id(listener));
	CHECK(!is_readable(near, 1000), "the client did not wait");
	accept_request();
	PASS(near, ESTABLISHED);
}

CASE(requests_beyond_the_backlog_wait_their_turn)
{
	open_channels();
	start_listening(2);
	for (int i = 0; i < 4; i++)
		ask();
	CHECK(!is_readable(near, QUIET_MS), "a request was refused");
	for (int i = 0; i < 4; i++) {
		CHECK(is_readable(far, 4 * WAIT_MS), "request %d never came", i);
		take_request();
	}
	CHECK(!is_readable(far, QUIET_MS), "a request came twice");
}

/* The kernel has another errno for a clash with the wildcard. */
static void check_overlaps(struct sockaddr_in *address)
{
	FAILS(rdma_bind_addr(new_id(far), SA(address)), EADDRNOTAVAIL);
}

CASE(a_source_port_is_reserved_while_its_id_lives)
{
	open_channels();
	start_listening(0);
	client = routed_to(&own);
	struct sockaddr_in source = own, any = { .sin_family = AF_INET };
	source.sin_port = any.sin_port = rdma_get_src_port(client);
	FAILS(rdma_bind_addr(new_id(far), SA(&source)), EADDRINUSE);
	check_overlaps(&any);
	OK(rdma_destroy_id(client));
	OK(rdma_bind_addr(new_id(far), SA(&any)));
	check_overlaps(&any);
}

static void *read_for_ever(void *channel)
{
	struct rdma_cm_event *event;
	rdma_get_cm_event(channel, &event);
	LEAVE(1, "the wait has ended: %s", strerror(errno));
}

static void *poll_for_ever(void *channel)
{
	is_readable(channel, -1);
	LEAVE(1, "the poll has ended");
}

CASE(threads_that_wait_on_a_channel_sleep_on_when_it_is_destroyed)
{
	open_channels();
	pthread_t threads[2];
	OK(pthread_create(threads, NULL, read_for_ever, near));
	OK(pthread_create(threads + 1, NULL, poll_for_ever, far));
	sleep(1);
	rdma_destroy_event_channel(near);
	rdma_destroy_event_channel(far);
	usleep(QUIET_MS * 1000);
}

CASE(idle_event_descriptors_are_neither_readable_nor_writable)
{
	open_channels();
	int fds[] = { MADE(ibv_create_comp_channel(ctx))->fd, ctx->async_fd, near->fd };
	for (int i = 0; i < 3; i++)
		SAME(poll(&(struct pollfd){ .fd = fds[i], .events = POLLIN | POLLOUT }, 1, 0), 0);
}

CASE(a_port_has_one_owner)
{
	open_channels();
	start_listening(0);
	struct sockaddr_in any = { .sin_family = AF_INET, .sin_port = own.sin_port };
	struct sockaddr_in6 any6 = { .sin6_family = AF_INET6, .sin6_port = own.sin_port };
	FAILS(rdma_bind_addr(new_id(far), SA(&own)), EADDRINUSE);
	check_overlaps(&any);
	struct rdma_cm_id *only6 = new_id(far), *wildcard = new_id(far);
	OK(rdma_set_option(only6, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &(int){ 1 }, sizeof(int)));
	OK(rdma_bind_addr(only6, SA(&any6)));
	OK(rdma_destroy_id(listener));
	OK(rdma_bind_addr(wildcard, SA(&any)));
	CHECK(!wildcard->verbs, "the wildcard has a device");
	check_overlaps(&own);
	transport = UD;
	OK(rdma_bind_addr(new_id(far), SA(&own)));
}

CASE(a_reused_address_has_one_listener)
{
	open_channels();
	start_listening(0);
	OK(rdma_destroy_id(listener));
	struct rdma_cm_id *ids[] = { new_id(far), new_id(far) };
	for (int i = 0; i < 2; i++) {
		OK(rdma_set_option(ids[i], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 1 }, sizeof(int)));
		OK(rdma_bind_addr(ids[i], SA(&own)));
	}
	OK(rdma_destroy_id(ids[1]));
	OK(rdma_listen(ids[0], 0));
	ids[1] = new_id(far);
	OK(rdma_set_option(ids[1], RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){ 1 }, sizeof(int)));
	FAILS(rdma_bind_addr(ids[1], SA(&own)), EADDRINUSE);
}

CASE(ipv6_connects)
{
	open_channels();
	setup_soft0();
	struct sockaddr_in6 address = { .sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	NEED(!bind(socket(AF_INET6, SOCK_DGRAM, 0), SA(&address), sizeof address), "a host with an IPv6 address");
	listener = new_id(far);
	OK(rdma_bind_addr(listener, SA(&address)));
	OK(rdma_listen(listener, 0));
	client = routed_to(rdma_get_local_addr(listener));
	OK(rdma_create_qp(client, NULL, sizes(client)));
	OK(rdma_connect(client, NULL));
	take_request();
	SAME(rdma_get_peer_addr(server)->sa_family, AF_INET6);
	accept_request();
	PASS(near, ESTABLISHED);
	check_sends(client, server);
}

CASE(a_datagram_service_gives_its_queue_pair, UD)
{
	open_channels();
	start_listening(0);
	FAILS(rdma_connect(routed_to(&own), with_data(181, 4)), EINVAL);
	OK(rdma_connect(client = routed_to(&own), with_data(180, 4)));
	struct rdma_cm_event *event = EVENT(far, CONNECT_REQUEST);
	CHECK(event->param.ud.private_data_len == 180 && all_are(event->param.ud.private_data, 180, 4), "wrong private data");
	server = event->id;
	OK(rdma_create_qp(server, NULL, sizes(server)));
	SAME(state_of(server->qp), IBV_QPS_RTS);
	OK(rdma_accept(server, with_data(136, 5)));
	struct rdma_ud_param heard = EVENT(near, ESTABLISHED)->param.ud;
	CHECK(heard.qp_num == server->qp->qp_num && heard.qkey == RDMA_UDP_QKEY, "wrong queue pair");
	CHECK(all_are(heard.private_data, 136, 5), "wrong private data");
	MADE(ibv_create_ah(client->pd, &heard.ah_attr));
}

static void ready_by_hand(struct rdma_cm_id *id, struct ibv_qp *qp)
{
	for (int i = 0, mask; i < 3; i++) {
		struct ibv_qp_attr attr = { .qp_state = steps[i] };
		OK(rdma_init_qp_attr(id, &attr, &mask));
		OK(ibv_modify_qp(qp, &attr, mask));
	}
}

CASE(a_program_moves_its_own_queue_pairs)
{
	open_channels();
	start_listening(0);
	struct ibv_cq *cq = new_cq();
	struct ibv_qp *a = new_qp(IBV_QPT_RC, new_cq()), *b = new_qp(IBV_QPT_RC, cq);
	struct ibv_ece ece = { .vendor_id = 0x123456, .options = 9 }, heard;
	struct rdma_conn_param *param = with_data(0, 0);
	client = routed_to(&own);
	FAILS(rdma_connect(client, NULL), EINVAL);
	OK(rdma_set_local_ece(client, &ece));
	param->qp_num = a->qp_num;
	OK(rdma_connect(client, param));
	take_request();
	OK(rdma_get_remote_ece(server, &heard));
	CHECK(heard.vendor_id == ece.vendor_id && heard.options == ece.options, "wrong ECE options");
	ready_by_hand(server, b);
	param->qp_num = b->qp_num;
	OK(rdma_accept(server, param));
	PASS(near, CONNECT_RESPONSE);
	ready_by_hand(client, a);
	OK(rdma_establish(client));
	PASS(far, ESTABLISHED);
	OK(post_recv(b, 1, span(new_mr(64, 0, FULL), 0, 64)));
	OK(post_op(a, IBV_WR_SEND, span(new_mr(64, 1, FULL), 0, 64), NULL, 0));
	EXPECT(cq, IBV_WC_SUCCESS);
}

static struct rdma_cm_id *endpoint(int flags)
{
	struct rdma_addrinfo hints = { .ai_flags = flags | RAI_NUMERICHOST, .ai_port_space = RDMA_PS_TCP }, *info;
	struct rdma_cm_id *id;
	char host[32], service[8];
	uint8_t *ip = gid.raw + 12;
	sprintf(host, "%d.%d.%d.%d", ip[0], ip[1], ip[2], ip[3]);
	sprintf(service, "%d", be16toh(own.sin_port));
	CHECK(rdma_getaddrinfo("no number", service, &hints, &info), "a name passed for a number");
	OK(rdma_getaddrinfo(host, service, &hints, &info));
	OK(rdma_create_ep(&id, info, NULL, sizes(NULL)));
	rdma_freeaddrinfo(info);
	return id;
}

static void *serve_one(void *unused)
{
	OK(rdma_get_request(listener, &server));
	CHECK(server->qp && all_are(server->event->param.conn.private_data, 8, 6), "the request is incomplete");
	OK(rdma_accept(server, NULL));
	return unused;
}

CASE(synchronous_endpoints_wait_for_their_events)
{
	pthread_t thread;
	open_channels();
	listener = endpoint(RAI_PASSIVE);
	OK(rdma_listen(listener, 0));
	own.sin_port = rdma_get_src_port(listener);
	OK(pthread_create(&thread, NULL, serve_one, NULL));
	OK(rdma_connect(client = endpoint(0), with_data(8, 6)));
	OK(pthread_join(thread, NULL));
	check_sends(client, server);
	rdma_destroy_ep(listener);
	rdma_destroy_ep(server);
	OK(rdma_disconnect(client));
	SAME(client->event->event, RDMA_CM_EVENT_DISCONNECTED);
	FAILS(rdma_connect(endpoint(0), NULL), ECONNREFUSED);
}

CASE(waiting_events_follow_an_id_to_another_channel)
{
	struct rdma_cm_event *event;
	open_channels();
	OK(fcntl(near->fd, F_SETFL, O_NONBLOCK));
	FAILS(rdma_get_cm_event(near, &event), EAGAIN);
	OK(rdma_resolve_addr(client = new_id(near), NULL, SA(&own), WAIT_MS));
	CHECK(is_readable(near, WAIT_MS), "no event");
	OK(rdma_migrate_id(client, far));
	CHECK(!is_readable(near, 0), "the event stayed behind");
	PASS(far, ADDR_RESOLVED);
	OK(rdma_migrate_id(client, NULL));
	OK(rdma_resolve_route(client, WAIT_MS));
	SAME(client->event->event, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

static void *wait_for_ever(void *unused)
{
	struct rdma_cm_event *event;
	rdma_get_cm_event(near, &event);
	return unused;
}

CASE(a_waiting_thread_can_be_cancelled)
{
	open_channels();
	listener = endpoint(RAI_PASSIVE);
	OK(rdma_listen(listener, 0));
	void *(*waits[])(void *) = { wait_for_ever, serve_one }, *result;
	for (int i = 0; i < 2; i++) {
		pthread_t thread;
		OK(pthread_create(&thread, NULL, waits[i], NULL));
		usleep(QUIET_MS * 1000);
		OK(pthread_cancel(thread));
		OK(pthread_join(thread, &result));
		CHECK(result == PTHREAD_CANCELED, "wait %d ended by itself", i);
	}
}

/* Leaves a child that has a connection to `server`, and that ends when it is next met. */
static void connect_child(void)
{
	if (split()) {
		open_channels();
		own.sin_port = swap(0);
		ask();
		PASS(near, ESTABLISHED);
		meet();
		exit(0);
	}
	swap(own.sin_port);
	take_request();
	accept_request();
	PASS(far, ESTABLISHED);
}

CASE(a_peer_that_exits_or_is_killed_is_disconnected)
{
	open_channels();
	setup_soft0();
	start_listening(0);
	connect_child();
	meet();
	join();
	PASS(far, DISCONNECTED);
	rdma_destroy_ep(server);
	connect_child();
	kill_child();
	PASS(far, DISCONNECTED);
	OK(rdma_disconnect(server));
}

CASE(a_killed_peer_is_disconnected_though_its_child_lives)
{
	open_channels();
	setup_soft0();
	start_listening(0);
	if (split()) {
		char end;
		open_channels();
		own.sin_port = swap(0);
		ask();
		PASS(near, ESTABLISHED);
		if (!fork())
			_exit(read(peer_socket, &end, 1) > 0); /* returns when the case ends */
		kill(getpid(), SIGKILL);
	}
	swap(own.sin_port);
	take_request();
	accept_request();
	PASS(far, ESTABLISHED);
	PASS(far, DISCONNECTED);
}

CASE(a_server_without_descriptors_refuses_at_once_and_recovers)
{
	if (split()) {
		open_channels();
		setup_soft0();
		own.sin_port = swap(0);
		ask();
		check_status(EVENT(near, REJECTED), NO_RESOURCES);
		meet();
		ask();
		PASS(near, ESTABLISHED);
		meet();
		exit(0);
	}
	open_channels();
	setup_soft0();
	start_listening(0);
	struct ibv_qp_init_attr init = *sizes(NULL);
	init.send_cq = init.recv_cq = MADE(ibv_create_cq(listener->verbs, 16, NULL, NULL, 0));
	struct rlimit limit;
	OK(getrlimit(RLIMIT_NOFILE, &limit));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 128, limit.rlim_max }));
	while (dup(peer_socket) >= 0)
		;
	swap(own.sin_port);
	take_request();
	OK(rdma_create_qp(server, NULL, &init));
	FAILS(rdma_accept(server, NULL), EMFILE);
	OK(setrlimit(RLIMIT_NOFILE, &limit));
	meet();
	take_request();
	accept_request();
	PASS(far, ESTABLISHED);
	meet();
	join();
}

CASE(a_child_disturbs_no_inherited_id_and_keeps_no_port)
{
	open_channels();
	setup_soft0();
	start_listening(0);
	connect_pair();
	if (split()) {
		FAILS(rdma_listen(listener, 0), EINVAL);
		OK(rdma_disconnect(client));
		rdma_destroy_ep(client);
		rdma_destroy_event_channel(near);
	}
	meet();
	if (child) {
		OK(rdma_destroy_id(listener));
		start_listening(0);
	}
	meet();
	join();
	CHECK(!is_readable(far, QUIET_MS), "the child ended the connection");
	check_sends(client, server);
}

CASE(a_shared_receive_queue_serves_its_id)
{
	open_channels();
	start_listening(0);
	ask();
	take_request();
	struct ibv_srq_init_attr init = { .attr = { .max_wr = 4, .max_sge = 1 } };
	OK(rdma_create_srq(server, NULL, &init));
	accept_request();
	CHECK(server->qp->srq == server->srq, "the queue pair has no shared queue");
	PASS(near, ESTABLISHED);
	check_sends(client, server);
	rdma_destroy_ep(server);
}

CASE(a_request_names_its_transport, UC, XRC)
{
	open_channels();
	setup_soft0();
	start_listening(0);
	client = routed_to(&own);
	struct ibv_qp_init_attr *init = sizes(client);
	init->qp_type = transport;
	OK(rdma_create_qp(client, NULL, init));
	OK(rdma_connect(client, NULL));
	take_request();
	SAME(server->qp_type, transport == UC ? IBV_QPT_UC : IBV_QPT_XRC_RECV);
	if (transport == XRC)
		OK(rdma_create_srq(server, NULL, &(struct ibv_srq_init_attr){ .attr = { .max_wr = 4, .max_sge = 1 } }));
	accept_request();
	PASS(near, ESTABLISHED);

	struct ibv_mr *mr = MADE(rdma_reg_msgs(server, pages(64, 0), 64));
	struct ibv_send_wr wr = { .opcode = IBV_WR_SEND };
	if (transport == XRC)
		OK(ibv_get_srq_num(server->srq, &wr.qp_type.xrc.remote_srqn));
	OK(rdma_post_recv(server, NULL, mr->addr, 64, mr));
	OK(post(client->qp, wr));
	EXPECT(server->recv_cq, IBV_WC_SUCCESS);
	rdma_destroy_ep(server);
}

CASE(a_group_is_joined_once_and_left_once, UD)
{
	open_channels();
	setup_soft0();
	struct sockaddr_in group = { .sin_family = AF_INET, .sin_addr = { htobe32(0xef010203) } };
	client = new_id(near);
	FAILS(rdma_join_multicast(client, SA(&group), NULL), EINVAL);
	OK(rdma_bind_addr(client, SA(&own)));
	FAILS(rdma_join_multicast(client, SA(&own), NULL), EINVAL);
	OK(rdma_join_multicast(client, SA(&group), NULL));
	FAILS(rdma_join_multicast(client, SA(&group), NULL), EADDRINUSE);
	OK(rdma_leave_multicast(client, SA(&group)));
	CHECK(!is_readable(near, 0), "the join was not cancelled");
	FAILS(rdma_leave_multicast(client, SA(&group)), EADDRNOTAVAIL);
	OK(rdma_join_multicast(client, SA(&group), &group));
	struct rdma_ud_param heard = EVENT(near, MULTICAST_JOIN)->param.ud;
	CHECK(heard.private_data == &group && heard.qp_num == 0xffffff, "wrong parameters");
	CHECK(!memcmp(heard.ah_attr.grh.dgid.raw + 12, &group.sin_addr, 4), "wrong group");
}

CASE(bad_input_is_refused_and_changes_nothing)
{
	open_channels();
	setup_soft0();
	struct sockaddr_in foreign = { .sin_family = AF_INET, .sin_addr = { htobe32(0xcb0071fe) } };
	struct sockaddr_in6 other_family = { .sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT };
	struct rdma_cm_id *id = new_id(near), *none;
	FAILS(rdma_create_id(near, &none, NULL, 77), EINVAL);
	FAILS(rdma_create_id(near, NULL, NULL, RDMA_PS_TCP), EINVAL);
	FAILS(rdma_destroy_id(NULL), EINVAL);
	FAILS(rdma_get_cm_event(near, NULL), EINVAL);
	FAILS(rdma_ack_cm_event(NULL), EINVAL);
	FAILS(rdma_getaddrinfo(NULL, NULL, NULL, &(struct rdma_addrinfo *){ NULL }), EINVAL);
	FAILS(rdma_bind_addr(id, NULL), EINVAL);
	FAILS(rdma_bind_addr(id, &(struct sockaddr){ .sa_family = AF_UNIX }), EAFNOSUPPORT);
	FAILS(rdma_bind_addr(id, SA(&foreign)), EADDRNOTAVAIL);
	FAILS(rdma_resolve_addr(id, SA(&own), SA(&other_family), WAIT_MS), EINVAL);
	FAILS(rdma_resolve_route(id, WAIT_MS), EINVAL);
	FAILS(rdma_create_qp(id, NULL, sizes(id)), EINVAL);
	FAILS(rdma_connect(id, with_data(0, 0)), EINVAL);
	FAILS(rdma_accept(id, with_data(0, 0)), EINVAL);
	FAILS(rdma_reject(id, NULL, 0), EINVAL);
	FAILS(rdma_establish(id), EINVAL);
	FAILS(rdma_disconnect(id), EINVAL);
	FAILS(rdma_get_request(id, &none), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(int){ 0 }, sizeof(int)), EINVAL);
	FAILS(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){ 32 }, 1), EINVAL);
	FAILS(rdma_set_option(id, 9, 9, &(int){ 0 }, sizeof(int)), ENOSYS);
	FAILS(rsocket(AF_INET, SOCK_STREAM, 0), EOPNOTSUPP);
	SAME(rpoll(&(struct pollfd){ .fd = near->fd, .events = POLLIN }, 1, 0), 0);

	start_listening(0);
	FAILS(rdma_bind_addr(listener, SA(&own)), EINVAL);
	FAILS(rdma_resolve_addr(listener, NULL, SA(&own), WAIT_MS), EINVAL);
	client = routed_to(&own);
	FAILS(rdma_init_qp_attr(client, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, &(int){ 0 }), EINVAL);
	struct ibv_qp_init_attr *huge = sizes(client);
	huge->cap.max_send_sge = 1 << 20;
	FAILS(rdma_create_qp(client, NULL, huge), EINVAL);
	CHECK(!client->send_cq && !client->recv_cq_channel, "a failed call left its queues");
	OK(rdma_create_qp(client, NULL, sizes(client)));
	FAILS(rdma_create_qp(client, NULL, sizes(client)), EINVAL);
	FAILS(rdma_connect(client, &(struct rdma_conn_param){ .initiator_depth = 254 }), EINVAL);
	OK(rdma_connect(client, NULL));
	take_request();
	FAILS(rdma_accept(server, with_data(197, 0)), EINVAL);
	accept_request();
	PASS(near, ESTABLISHED);
}
