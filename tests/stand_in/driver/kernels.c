// Loading and launching the kernels that Triton builds, for us and for Inductor.

#include "stand_in.h"

#include <elf.h>

enum { MOST_PARAMETERS = 512, DEFAULT_SHARED_BYTES = 49152 };

// A module, and also the one function in it.
typedef struct {
  char* name;
  int device;
  unsigned shared_limit;
  int parameter_count;
  unsigned parameter_sizes[MOST_PARAMETERS];
} Function;

// An entry of a cubin's `.nv.info.<function>` section. Only a sized one goes on past `length`.
typedef struct {
  uint8_t format, attribute;
  uint16_t length;
  uint32_t index;
  uint16_t position, offset;
  uint32_t packed_size;
} Info;
enum { SIZED_FORMAT = 4, PARAMETER_INFO = 0x17, PARAMETER_INFO_V2 = 0x45 };

// A launch passes no sizes, so a driver takes those of the parameters from the cubin.
static void read_parameter_sizes(const char* cubin, Function* function) {
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)cubin;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (int number = 0; number < header->e_shnum; number++) {
    if (strncmp(names + sections[number].sh_name, ".nv.info.", strlen(".nv.info."))) continue;
    const char* entry = cubin + sections[number].sh_offset;
    const char* end = entry + sections[number].sh_size;
    while (entry < end) {
      const Info* info = (const Info*)entry;
      entry += 4 + (info->format == SIZED_FORMAT ? info->length : 0);
      if (info->attribute != PARAMETER_INFO && info->attribute != PARAMETER_INFO_V2) continue;
      bool is_first_version = info->attribute == PARAMETER_INFO;
      unsigned size = is_first_version ? info->packed_size >> 18 : info->packed_size & 0xFFFF;
      function->parameter_sizes[info->position] = size;
      function->parameter_count++;
    }
  }
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  Function* function = calloc(1, sizeof(Function));
  function->device = current_device;
  function->shared_limit = DEFAULT_SHARED_BYTES;
  if (image && memcmp(image, ELFMAG, SELFMAG) == 0) read_parameter_sizes(image, function);
  *module = (CUmodule)function;
  return CUDA_SUCCESS;
}

// Inductor loads its own kernels from files. Their parameters are not logged.
CUresult cuModuleLoad(CUmodule* module, const char* path) { return cuModuleLoadData(module, NULL); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ((Function*)module)->name = strdup(name);
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  // Triton tries a newer attribute first, and falls back to this one.
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_NOT_SUPPORTED;
  ((Function*)function)->shared_limit = value;
  return CUDA_SUCCESS;
}

// Why a launch cannot go ahead, or NULL.
static const char* objection(const CUlaunchConfig* config, const Function* function, void** parameters) {
  if (function->device != current_device) return "a function of another device";
  if (config->sharedMemBytes > function->shared_limit) return "too much shared memory";
  if (!config->gridDimX || !config->gridDimY || !config->gridDimZ) return "an empty grid";
  for (int position = 0; position < function->parameter_count; position++) {
    if (function->parameter_sizes[position] < sizeof(void*)) continue;
    // A pointer, or a tensor map, which begins with one.
    const Allocation* allocation = allocation_at(*(void**)parameters[position]);
    if (allocation && allocation->freed) return "a pointer into freed memory";
    if (allocation && allocation->device != current_device) return "memory of another device";
  }
  return NULL;
}

// The launch as JSON. The caller frees it.
static char* describe(const CUlaunchConfig* config, const Function* function, void** parameters) {
  char* text;
  size_t length;
  FILE* writer = open_memstream(&text, &length);
  fprintf(writer, "{\"name\": \"%s\", \"function\": %zu, \"device\": %d, \"stream\": %zu, ",
          function->name, (size_t)function, current_device, (size_t)config->hStream);
  fprintf(writer, "\"grid\": [%u, %u, %u], \"threads\": %u, \"shared\": %u, \"attributes\": [",
          config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
          config->sharedMemBytes);
  for (unsigned index = 0; index < config->numAttrs; index++)
    fprintf(writer, "%s%d", index ? ", " : "", config->attrs[index].id);
  fputs("], \"parameters\": [", writer);
  for (int position = 0; position < function->parameter_count; position++) {
    fputs(position ? ", \"" : "\"", writer);
    for (unsigned byte = 0; byte < function->parameter_sizes[position]; byte++)
      fprintf(writer, "%02x", ((const uint8_t*)parameters[position])[byte]);
    fputs("\"", writer);
  }
  fputs("]}", writer);
  fclose(writer);
  return text;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** parameters, void** extra) {
  const Function* function = (const Function*)handle;
  const char* reason = function ? objection(config, function, parameters) : "a null function";
  if (reason) return refuse(CUDA_ERROR_INVALID_VALUE, reason);
  if (!is_logging()) return CUDA_SUCCESS;
  char *launch = describe(config, function, parameters), *line;
  const char* kind = capture_launch(config->hStream, launch) ? "captured" : "launched";
  if (asprintf(&line, "{\"%s\": %s}\n", kind, launch) < 0) abort();
  log_lines(line);
  free(launch);
  free(line);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned threads_x, unsigned threads_y, unsigned threads_z, unsigned shared,
                        CUstream stream, void** parameters, void** extra) {
  CUlaunchConfig config = {grid_x, grid_y, grid_z, threads_x, threads_y, threads_z, shared, stream};
  return cuLaunchKernelEx(&config, function, parameters, extra);
}
