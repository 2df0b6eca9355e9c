// What the processor and the C library offer.
#pragma once

#include <cstddef>
#include <string>

namespace charcnn {

// Whether this processor can run the build for an instruction set. Ask the baseline build.
bool runs_here(const std::string& instruction_set);

// Whether this build, on this processor, multiplies bfloat16 in hardware.
bool has_bf16();

bool has_openmp();

std::size_t l1_cache_bytes();

// Asks for huge pages under a large block about to be filled: a fresh one otherwise spends longer
// in page faults than in the product that writes it.
void prefer_huge_pages(void* block, std::size_t bytes);

// Makes malloc keep freed blocks for the process, so that a training step reuses the last one's.
void retain_freed_memory();

}  // namespace charcnn
