/* Stands in for libcuda. Like the real one, it needs its device nodes, and loads the driver's compiler by name. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { /* the host has four, and a container sees those whose node it has */
    char node[32];
    *count = getenv("CUDA_VISIBLE_DEVICES") != NULL;
    for (int minor = 0; minor < 4; minor++) {
        sprintf(node, "/dev/nvidia%d", minor);
        *count += !getenv("CUDA_VISIBLE_DEVICES") && !access(node, F_OK);
    }
    return *count ? 0 : 100;
}
int cuDeviceGet(int *device, int number) { return *device = 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { return !memcpy(uuid, UUID, 16); }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuModuleLoadData(void **module, const char *ptx) { return dlopen(COMPILER, RTLD_NOW) ? 0 : 221; }
int cuModuleGetFunction(void **function, void *module, const char *name) { return strcmp(name, "answer"); }
int cuMemAlloc_v2(void **memory, size_t size) { return !(*memory = calloc(1, size)); }
int cuLaunchKernel(void *f, int a, int b, int c, int x, int y, int z, int shared, void *stream, int ***parameters) {
    **parameters[0] = 42;
    return 0;
}
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return !memcpy(to, from, size); }
