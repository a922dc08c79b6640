// What the files of the stand-in driver share. Calls that no file defines succeed and do nothing.

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_COUNT = 2 };

// card.c
extern __thread int current_device;
size_t total_memory(void);

// log.c: each event is a line of JSON in the file that $STAND_IN_LOG names.
bool is_logging(void);
void log_lines(const char* lines);
int refuse(int error, const char* reason);  // logs a fault, and returns `error`

// memory.c
typedef struct {
  char* start;
  size_t size;
  int device;
  bool freed;
} Allocation;
const Allocation* allocation_at(const void* address);  // NULL for the host's memory

// streams.c
bool capture_forbids_unsafe_calls(void);
bool capture_launch(cudaStream_t stream, const char* line);  // false unless `stream` is capturing
void* new_handle(void);
