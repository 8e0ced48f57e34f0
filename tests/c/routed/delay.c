/* Stands in for netem, which not every kernel has. What is routed into the tun comes back out of it later.
 * `delay TUN MILLIS SWAPS_PER_MILLE PID` runs until process PID is gone. */
#include "../common.h"
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <sys/ioctl.h>

#define MTU 1500
#define SLOTS 32768
/* Reading and writing take turns, so that neither holds up the other for long. */
#define BATCH 64
#define SECOND 1000000000LL
#define SEED 1

static struct packet { long long due; ssize_t len; char bytes[MTU]; } queue[SLOTS];
static unsigned head, tail;
static int tun, swaps_per_mille;
static long long delay;

static long long now_ns(void)
{
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * SECOND + t.tv_nsec;
}

static void enqueue(void)
{
	for (int i = 0; i < BATCH && tail - head < SLOTS; i++, tail++) {
		struct packet *last = &queue[tail % SLOTS], *previous = &queue[(tail - 1) % SLOTS];
		last->len = read(tun, last->bytes, MTU);
		if (last->len < 0) {
			CHECK(errno == EAGAIN, "read: %s", strerror(errno));
			return;
		}
		last->due = now_ns() + delay;
		if (tail != head && rand() % 1000 < swaps_per_mille) {
			struct packet held = *last;
			*last = *previous, *previous = held;
		}
	}
}

static void dequeue(void)
{
	for (int i = 0; i < BATCH && head != tail && queue[head % SLOTS].due <= now_ns(); i++, head++) {
		struct packet *first = &queue[head % SLOTS];
		CHECK(write(tun, first->bytes, first->len) == first->len, "write: %s", strerror(errno));
	}
}

int main(int argc, char **argv)
{
	CHECK(argc == 5, "usage: delay TUN MILLIS SWAPS_PER_MILLE PID");
	delay = atoi(argv[2]) * SECOND / 1000, swaps_per_mille = atoi(argv[3]);
	srand(SEED);
	struct ifreq interface = { .ifr_flags = IFF_TUN | IFF_NO_PI };
	snprintf(interface.ifr_name, IFNAMSIZ, "%s", argv[1]);
	tun = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
	CHECK(tun >= 0 && !ioctl(tun, TUNSETIFF, &interface), "cannot attach to the tun: %s", strerror(errno));
	puts("attached");
	fflush(stdout);
	while (head != tail || !kill(atoi(argv[4]), 0)) {
		enqueue();
		dequeue();
		long long wait = head == tail ? SECOND : queue[head % SLOTS].due - now_ns();
		if (wait > 0)
			ppoll(&(struct pollfd){ .fd = tun, .events = POLLIN }, 1,
			      &(struct timespec){ wait / SECOND, wait % SECOND }, NULL);
	}
}
