/* A libibverbs with one card, which prints the calls that reach it. */
#include "verbs.h"

static struct { void *ops[2]; int types[2]; char name[1000]; } card = {.name = "card0"};
static void *devices[] = {&card, NULL}, *context[64] = {&card}, *pd[2] = {context};
static char memory[64];

void **ibv_get_device_list(int *count) { return *count = 1, devices; }
void ibv_free_device_list(void **list) { assert(list == devices), puts("card: free list"); }
void *ibv_open_device(void *it) { return context; }
void *ibv_alloc_pd(void *it) { return puts("card: alloc pd"), pd; }
int ibv_dealloc_pd(void *it) { return puts("card: dealloc pd"), 0; }
void *ibv_alloc_buf(void *it, size_t size, void **buf) { return *buf = memory; }
void ibv_free_buf(void *buf) { puts("card: free buf"); }
void ibv_ack_async_event(void *event) { puts("card: ack event"); }
