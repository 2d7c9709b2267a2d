/* A LiteRT external delegate that really computes: it takes every TANH node.
 *
 * Options: takes=nothing leaves the whole graph, and any other option is refused.
 * The wheel ships no headers, so the structs are declared here, as far as they are used.
 */
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

enum { TANH = 28, DELEGATE = 51 };

typedef struct { int size; int data[]; } Ints;
typedef struct { int type; float *data; Ints *dims; char scale[12]; size_t bytes; char rest[64]; } Tensor;
typedef struct { Ints *inputs, *outputs; } Node;
typedef struct Context Context;
typedef struct Delegate { void *data; int (*prepare)(Context *, struct Delegate *); void *rest[8]; } Delegate;
typedef struct {
    void *init, *free;
    int (*prepare)(Context *, Node *), (*invoke)(Context *, Node *);
    void *profiling;
    int code;
    const char *name;
    void *rest[8];
} Kernel;
struct Context {
    size_t count;
    int (*plan)(Context *, Ints **);
    Tensor *tensors;
    void *own, *resize, *report, *add;
    int (*node)(Context *, int, Node **, Kernel **);
    int (*replace)(Context *, Kernel, const Ints *, Delegate *);
};

static int invoke(Context *context, Node *node) {
    Tensor *in = &context->tensors[node->inputs->data[0]], *out = &context->tensors[node->outputs->data[0]];
    for (size_t i = 0; i < out->bytes / sizeof(float); i++) out->data[i] = tanhf(in->data[i]);
    return 0;
}

static int take_nodes(Context *context, Delegate *delegate) {
    Ints *plan;
    context->plan(context, &plan);
    Ints *taken = calloc(1 + plan->size, sizeof(int));
    for (int i = 0; i < plan->size && !delegate->data; i++) {
        Node *node;
        Kernel *kernel;
        context->node(context, plan->data[i], &node, &kernel);
        if (kernel->code == TANH) taken->data[taken->size++] = plan->data[i];
    }
    int status = context->replace(context, (Kernel){.invoke = invoke, .code = DELEGATE, .name = "tanh"}, taken, delegate);
    free(taken);
    return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count, void (*report)(const char *)) {
    if (count && (strcmp(keys[0], "takes") || strcmp(values[0], "nothing"))) {
        report("no such option");
        return NULL;
    }
    Delegate *delegate = calloc(1, sizeof(Delegate));
    delegate->prepare = take_nodes;
    delegate->data = count ? delegate : NULL;
    return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
