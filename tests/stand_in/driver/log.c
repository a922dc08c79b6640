// The log of launches and faults. It is a file, so that tests can watch other processes too.

#include "stand_in.h"

#include <fcntl.h>
#include <unistd.h>

bool is_logging(void) { return getenv("STAND_IN_LOG") != NULL; }

void log_lines(const char* lines) {
  if (!is_logging()) return;
  int file = open(getenv("STAND_IN_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0644);
  if (file < 0 || write(file, lines, strlen(lines)) < 0) {
    perror("The stand-in driver cannot write its log");
    abort();  // A test must not pass for want of a log.
  }
  close(file);
}

int refuse(int error, const char* reason) {
  char line[256];
  snprintf(line, sizeof line, "{\"fault\": \"%s\"}\n", reason);
  log_lines(line);
  fprintf(stderr, "The stand-in driver refuses %s\n", reason);
  return error;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the stand-in driver";
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}
