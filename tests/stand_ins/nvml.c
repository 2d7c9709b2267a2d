/* NVIDIA's management library, for the cards in $CARDS_GB. The real pynvml drives it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long gigabytes(long index) {
    char *text = getenv("CARDS_GB");
    long size = 0;
    for (long n = 0; n <= index; n++) size = strtol(text, &text, 10);
    return size;
}

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "580.00"); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = atoi(getenv("DRIVER_CUDA")); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { for (*count = 0; gigabytes(*count); ++*count) {} return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = index + 1; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) { *card = atoi(uuid + strlen("GPU-")) + 1; return 0; }
int nvmlDeviceGetName(long card, char *text, unsigned size) { sprintf(text, "Card %ld", gigabytes(card - 1)); return 0; }

int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) {
    return sscanf(getenv("CAPABILITY"), "%d.%d", major, minor) != 2;
}

/* Total, free and used. A desktop holds half a gigabyte. */
int nvmlDeviceGetMemoryInfo(long card, unsigned long long memory[3]) {
    memory[0] = gigabytes(card - 1) << 30;
    memory[2] = 1 << 29;
    memory[1] = memory[0] - memory[2];
    return 0;
}
