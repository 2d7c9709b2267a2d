/* As much of NVIDIA's driver as the CUDA runtime asks before it finds it too old. */
#include <stdlib.h>

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER_CUDA")); return 0; }
