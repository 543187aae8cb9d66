/* process MODULE SCENARIO: runs a scenario of process.cpp, unloads it, and lives on for a moment. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char** argv) {
  void* module = argc == 3 ? dlopen(argv[1], RTLD_NOW) : NULL;
  void* symbol = module ? dlsym(module, "scenario") : NULL;
  void (*scenario)(const char*);
  if (!symbol) return fprintf(stderr, "%s\n", dlerror()), 2;
  memcpy(&scenario, &symbol, sizeof scenario);
  scenario(argv[2]);
  if (dlclose(module) || dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD)) return fputs("the module stays loaded\n", stderr), 1;
  return usleep(50000);
}
