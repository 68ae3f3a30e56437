/* Runs an exported model of fixed shapes on raw files, one for each input and then one for each output.
 *
 *     run exported/net.weights CACHE_FOLDER input.bin output.bin
 *
 * The variables OPENCL_DRIVER and OPENCL_DEVICE choose the library and the device. */
#include <stdio.h>
#include <stdlib.h>

#include "net.h"

/* Returns the bytes of a file, which must have exactly so many, or NULL. */
static void *load(const char *path, size_t bytes) {
  FILE *file = fopen(path, "rb");
  void *data = malloc(bytes + 1);
  if (!file || !data || fread(data, 1, bytes + 1, file) != bytes) {
    fprintf(stderr, "\"%s\" must be a file of %zu bytes\n", path, bytes);
    free(data);
    data = NULL;
  }
  if (file) fclose(file);
  return data;
}

static int save(net_model *model, int output, const char *path) {
  net_tensor tensor;
  FILE *file = NULL;
  void *data = net_describe_output(model, output, &tensor) ? NULL : malloc(tensor.bytes + 1);
  int is_saved = data && !net_read_output(model, output, data, tensor.bytes) && (file = fopen(path, "wb")) &&
                 fwrite(data, 1, tensor.bytes, file) == tensor.bytes;
  if (file && fclose(file)) is_saved = 0;
  if (is_saved) printf("%s: %zu bytes of %s\n", tensor.name, tensor.bytes, tensor.type);
  else fprintf(stderr, "cannot write \"%s\"\n", path);
  free(data);
  return is_saved;
}

int main(int count, char **arguments) {
  net_options options = {0};
  net_input inputs[net_INPUTS] = {{0}};
  net_model *model;
  net_tensor tensor;
  int at, is_fine;
  if (count != 3 + net_INPUTS + net_OUTPUTS) {
    fprintf(stderr, "usage: run WEIGHTS CACHE_FOLDER, then %d inputs and %d outputs\n", net_INPUTS, net_OUTPUTS);
    return 2;
  }
  options.weights_path = arguments[1];
  options.cache_folder = arguments[2];
  options.driver = getenv("OPENCL_DRIVER");
  options.device = getenv("OPENCL_DEVICE");

  is_fine = !net_create(&options, &model);
  if (is_fine && *net_warning(model)) fprintf(stderr, "warning: %s\n", net_warning(model));
  for (at = 0; is_fine && at < net_INPUTS; at++) {
    is_fine = !net_describe_input(model, at, &tensor) && (inputs[at].data = load(arguments[3 + at], tensor.bytes));
    inputs[at].bytes = tensor.bytes;
  }
  is_fine = is_fine && !net_run(model, NULL, inputs, NULL);
  for (at = 0; is_fine && at < net_OUTPUTS; at++) is_fine = save(model, at, arguments[3 + net_INPUTS + at]);
  if (*net_message(model)) fprintf(stderr, "%s\n", net_message(model));

  for (at = 0; at < net_INPUTS; at++) free((void *)inputs[at].data);
  net_destroy(model);
  return !is_fine;
}
