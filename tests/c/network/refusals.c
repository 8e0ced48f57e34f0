/* Connections that soft0 must refuse at CASE_ADDRESS. Whoever starts a case judges the explanation. */
#include "hosts.h"

/* Returns the errno of a connection to an address that is not this host's. */
static int connect_abroad(void)
{
	use_own_address();
	conn.ah_attr.grh.dgid = gid;
	conn.ah_attr.grh.dgid.raw[15]++;
	struct ibv_qp *qp = new_qp(IBV_QPT_RC, new_cq());
	conn.dest_qp_num = qp->qp_num;
	OK(move_qp(qp, IBV_QPS_INIT, rc_masks[0]));
	return move_qp(qp, IBV_QPS_RTR, rc_masks[1]);
}

static void take_port(void)
{
	struct sockaddr_in own = { .sin_family = AF_INET, .sin_port = htons(4791), .sin_addr = { inet_addr(setting("CASE_ADDRESS")) } };
	OK(bind(socket(AF_INET, SOCK_DGRAM, 0), (struct sockaddr *)&own, sizeof own));
}

CASE(a_taken_port_is_refused)
{
	take_port();
	setup();
	SAME(connect_abroad(), EADDRINUSE);
}

/* For a run with ANYVERBS_UDP_PORT. */
CASE(a_taken_port_can_be_avoided)
{
	take_port();
	setup();
	OK(connect_abroad());
}

CASE(a_path_mtu_beyond_the_link_is_refused)
{
	setup();
	conn.path_mtu = IBV_MTU_2048;
	SAME(connect_abroad(), EINVAL);
}

CASE(an_address_without_a_route_is_refused)
{
	setup();
	conn.ah_attr.grh.dgid = gid_of("203.0.113.9");
	struct ibv_qp *qp = new_qp(IBV_QPT_RC, new_cq());
	OK(move_qp(qp, IBV_QPS_INIT, rc_masks[0]));
	SAME(move_qp(qp, IBV_QPS_RTR, rc_masks[1]), ENETUNREACH);
	SAME(state_of(qp), IBV_QPS_INIT);
}
