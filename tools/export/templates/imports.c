/* ---- Memory that something else has allocated, such as a camera ---- */

static cl_mem through_arm(model *m, uint64_t flags, intptr_t type, void *memory, size_t bytes, int32_t *code) {
  cl_mem (*call)(cl_context, uint64_t, const intptr_t *, void *, size_t, int32_t *);
  intptr_t properties[3] = {CL_ARM_TYPE, 0, 0};
  properties[1] = type;
  return load_extension(m, "clImportMemoryARM", &call) ? call(m->context, flags, properties, memory, bytes, code) : NULL;
}

/* The driver gets a descriptor of its own, since it may close it. */
static cl_mem through_khronos(model *m, uint64_t flags, int fd, size_t bytes, int32_t *code) {
  cl_mem (*call)(cl_context, const uint64_t *, uint64_t, size_t, void *, int32_t *);
  uint64_t properties[3] = {CL_KHR_DMA_BUF, 0, 0};
  const int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  cl_mem memory = NULL;
  if (own < 0) return NULL;
  properties[1] = (uint64_t)own;
  if (load_function(m, "clCreateBufferWithProperties", &call)) memory = call(m->context, properties, flags, bytes, NULL, code);
  if (!memory) close(own);
  return memory;
}

typedef struct { void *start; size_t bytes; } mapped_pages;

static void unmap_pages(cl_mem memory, void *pages) {
  (void)memory;
  munmap(((mapped_pages *)pages)->start, ((mapped_pages *)pages)->bytes);
  free(pages);
}

/* A CPU's driver uses mapped pages in place. */
static cl_mem through_mapping(model *m, uint64_t flags, int fd, size_t bytes, int32_t *code) {
  mapped_pages *pages = (mapped_pages *)malloc(sizeof *pages);
  void *start = pages ? mmap(NULL, bytes, PROT_READ | (flags == CL_READ_WRITE ? PROT_WRITE : 0), MAP_SHARED, fd, 0) : MAP_FAILED;
  cl_mem memory;
  if (start == MAP_FAILED) {
    fail(m, NAME_BAD_ARGUMENT, "the dma-buf cannot be mapped: %s", strerror(errno));
    free(pages);
    return NULL;
  }
  pages->start = start, pages->bytes = bytes;
  if (!(memory = m->cl.CreateBuffer(m->context, flags | CL_USE_HOST, bytes, start, code))) unmap_pages(NULL, pages);
  else m->cl.SetMemObjectDestructorCallback(memory, unmap_pages, pages);
  return memory;
}

static cl_mem import_dma_buf(model *m, int fd, size_t bytes) {
  struct { uint32_t type, cache_policy; int fd; void *mapping; } qcom = {0, CL_QCOM_UNCACHED, 0, NULL};
  const uint64_t flags = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY ? CL_READ_ONLY : CL_READ_WRITE;
  const off_t held = lseek(fd, 0, SEEK_END); /* That is how a dma-buf tells its size. */
  int32_t code = -59;
  uint64_t padding;
  cl_mem memory = NULL;
  if (held < 0) fail(m, NAME_BAD_ARGUMENT, "the file descriptor %d is no dma-buf: %s", fd, strerror(errno));
  lseek(fd, 0, SEEK_SET);
  qcom.type = has_extension(m, "cl_qcom_dmabuf_host_ptr") ? CL_QCOM_DMA_BUF : has_extension(m, "cl_qcom_ion_host_ptr") ? CL_QCOM_ION : 0;
  qcom.fd = fd, padding = qcom.type ? limit(m, CL_QCOM_PADDING) : 0;
  if ((uint64_t)held < bytes || (uint64_t)held - bytes < padding)
    fail(m, NAME_BAD_ARGUMENT, "the dma-buf has %lld bytes, but %llu are asked for, and this driver needs %d more after them",
         (long long)held, (unsigned long long)bytes, (int)padding);
  if (m->status) return NULL;
  /* Old drivers do not list the kinds of memory that they take. */
  if (has_extension(m, "cl_arm_import_memory")) memory = through_arm(m, flags, CL_ARM_DMA_BUF, &fd, bytes, &code);
  else if (qcom.type) memory = m->cl.CreateBuffer(m->context, flags | CL_USE_HOST | CL_QCOM_HOST_POINTER, bytes, &qcom, &code);
  else if (has_extension(m, "cl_khr_external_memory_dma_buf")) memory = through_khronos(m, flags, fd, bytes, &code);
  else if (limit(m, CL_DEVICE_TYPE) & CL_CPU) memory = through_mapping(m, flags, fd, bytes, &code);
  else fail(m, NAME_UNSUPPORTED, "the driver has no extension that imports a dma-buf");
  check(m, code, "import the dma-buf");
  return memory;
}

static cl_mem import_hardware_buffer(model *m, struct AHardwareBuffer *buffer, size_t bytes) {
  struct { uint32_t type, cache_policy; struct AHardwareBuffer *buffer; } qcom = {CL_QCOM_HARDWARE_BUFFER, CL_QCOM_WRITEBACK, NULL};
  int32_t code = -59;
  cl_mem memory = NULL;
  qcom.buffer = buffer;
  if (has_extension(m, "cl_arm_import_memory_android_hardware_buffer"))
    memory = through_arm(m, CL_READ_WRITE, CL_ARM_HARDWARE_BUFFER, buffer, bytes, &code);
  else if (has_extension(m, "cl_qcom_android_ahardwarebuffer_host_ptr"))
    memory = m->cl.CreateBuffer(m->context, CL_READ_WRITE | CL_USE_HOST | CL_QCOM_HOST_POINTER, bytes, &qcom, &code);
  else fail(m, NAME_UNSUPPORTED, "the driver has neither Arm's nor Qualcomm's extension for an AHardwareBuffer");
  check(m, code, "import the AHardwareBuffer");
  return memory;
}

NAME_status NAME_import_dma_buf(NAME_model *m, int fd, size_t bytes, struct _cl_mem **memory) {
  if (memory) *memory = NULL;
  if (!enter(m)) return status_of(m);
  if (memory && bytes) *memory = import_dma_buf(m, fd, bytes);
  else fail(m, NAME_BAD_ARGUMENT, "an import needs a number of bytes, and a place for the buffer");
  return m->status;
}

NAME_status NAME_import_hardware_buffer(NAME_model *m, struct AHardwareBuffer *buffer, size_t bytes, struct _cl_mem **memory) {
  if (memory) *memory = NULL;
  if (!enter(m)) return status_of(m);
  if (buffer && memory && bytes) *memory = import_hardware_buffer(m, buffer, bytes);
  else fail(m, NAME_BAD_ARGUMENT, "an import needs an AHardwareBuffer, a number of bytes, and a place for the buffer");
  return m->status;
}

void NAME_release_memory(NAME_model *m, struct _cl_mem *memory) {
  if (m && m->is_ready && memory) m->cl.ReleaseMemObject(memory);
}
