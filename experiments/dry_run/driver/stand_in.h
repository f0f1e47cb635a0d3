/* What the parts of the stand-in driver share. */
#pragma once

#define _GNU_SOURCE
/* These two headers need one that no wheel has, and C takes nothing from them. */
#define __CUDA_BF16_H__
#define __CUDA_FP16_H__

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DEVICES 64
#define MIB ((size_t)1 << 20)

/* Define a call that changes nothing that we model. The label avoids the header's prototype. */
#define SUCCEEDS(name)                        \
    int succeeds_##name(void) __asm__(#name); \
    int succeeds_##name(void) { return 0; }

/* log.c */
void record(const char *kind, const void *stream, const char *name, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
void record_plain(const char *kind, const void *stream, const char *name);
int refuse(const char *name);

/* device.c */
long long setting(const char *variable, long long fallback);
int current_device(void);
int visible_devices(void);
int physical_device(int device);
const char *device_name(void);
void open_context(int device);

/* memory.c */
size_t card_bytes(void);
bool charge(int device, size_t bytes);
void refund(int device, size_t bytes);

/* streams.c */
void *new_handle(void);
