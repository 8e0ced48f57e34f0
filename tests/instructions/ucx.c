/* ucx ROUNDS MESSAGES: the work of verbs.c, as UCX tag messages between two workers of one thread. */
#include <stdio.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

#define TAG 1
#define CHECK(ok, what) ((ok) ? (void)0 : (printf("%s:%d: %s\n", __FILE__, __LINE__, what), exit(1)))
#define OK(call) CHECK((call) == UCS_OK, #call " failed")

static ucp_worker_h workers[2];
static ucp_ep_h endpoints[2];
static uint64_t payload, landed;

/* Callgrind counts this function by its name. */
__attribute__((noipa)) void counted_round(long messages)
{
	ucp_request_param_t defaults = { 0 };
	for (long i = 0; i < messages; i++) {
		int from = i & 1, to = !from;
		void *receive = ucp_tag_recv_nbx(workers[to], &landed, sizeof landed, TAG, -1, &defaults);
		void *send = ucp_tag_send_nbx(endpoints[from], &payload, sizeof payload, TAG, &defaults);
		if (UCS_PTR_IS_PTR(send)) {
			while (ucp_request_check_status(send) == UCS_INPROGRESS) {
				ucp_worker_progress(workers[0]);
				ucp_worker_progress(workers[1]);
			}
			ucp_request_free(send);
		}
		if (UCS_PTR_IS_PTR(receive)) {
			do
				ucp_worker_progress(workers[to]);
			while (ucp_request_check_status(receive) == UCS_INPROGRESS);
			ucp_request_free(receive);
		}
	}
}

int main(int argc, char **argv)
{
	CHECK(argc == 3, "usage: ucx ROUNDS MESSAGES");
	ucp_context_h context;
	ucp_params_t features = { .field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG };
	OK(ucp_init(&features, NULL, &context));
	ucp_address_t *addresses[2];
	for (int i = 0; i < 2; i++) {
		size_t length;
		OK(ucp_worker_create(context, &(ucp_worker_params_t){ 0 }, &workers[i]));
		OK(ucp_worker_get_address(workers[i], &addresses[i], &length));
	}
	for (int i = 0; i < 2; i++) {
		ucp_ep_params_t peer = { .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = addresses[!i] };
		OK(ucp_ep_create(workers[i], &peer, &endpoints[i]));
	}

	for (long round = 1; round <= atol(argv[1]); round++) {
		payload = 0x0101010101010101 * round;
		counted_round(atol(argv[2]));
		CHECK(landed == payload, "the message arrived changed");
	}
	/* UCX warns at exit about objects that were not destroyed. */
	_Exit(0);
}
