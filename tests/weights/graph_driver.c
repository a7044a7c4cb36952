/* The stand-in driver, with graphs. It prints each kernel that would run, and how it got there. */
#define cuLaunchKernel unused_launch
#include "../cuda/recording_driver.c"
#undef cuLaunchKernel

struct node {
  unsigned grid;
  intptr_t first_argument;
};

struct graph {
  int count;
  struct node nodes[200];
};

struct kernel_node {
  void* function;
  unsigned grid[3], block[3], shared_bytes;
  intptr_t** arguments;
};

int caller_is_capturing, update_result;
static struct graph* capture;
static struct node* last;

static int say(const char* how, struct node node) {
  printf("%s %u %ld\n", how, node.grid, (long)node.first_argument);
  return fflush(stdout);
}

int cuLaunchKernel(void* function, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned one, unsigned other, unsigned shared, void* stream,
                   intptr_t** arguments) {
  const struct node node = {x * y * z, *arguments[0]};
  if (!capture) return say("plain", node);
  *(last = &capture->nodes[capture->count++]) = node;
  return 0;
}

int cuStreamIsCapturing(void* stream, int* status) { return *status = caller_is_capturing, 0; }
int cuStreamBeginCapture_v2(void) { return !(capture = calloc(1, sizeof *capture)); }
int cuStreamEndCapture(void* stream, void** graph) { return *graph = capture, capture = NULL, 0; }
int cuGraphInstantiateWithFlags(void** executable, void* graph) { return *executable = graph, 0; }
int cuGraphDestroy(void* graph) { return free(graph), 0; }
SUCCEEDS(cuGraphExecDestroy)

int cuStreamGetCaptureInfo_v2(void* stream, int* status, void* id, void* graph,
                              struct node*** nodes, size_t* count) {
  return *nodes = &last, *count = 1, 0;
}

int cuGraphExecKernelNodeSetParams(void* graph, struct node* node, struct kernel_node* values) {
  *node = (struct node){values->grid[0] * values->grid[1] * values->grid[2], *values->arguments[0]};
  return update_result;
}

int cuGraphLaunch(struct graph* graph) {
  for (int at = 0; at < graph->count; ++at) say("graph", graph->nodes[at]);
  return 0;
}
