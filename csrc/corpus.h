// The sort behind a corpus's suffix array.
#pragma once

#include <cstdint>
#include <span>

namespace drafttree {

// Fills `order` with the positions of a text's tokens, sorted by the `context` tokens before each, nearest first.
// Ties go to the earlier position. It sorts in place, with one counter for each token id as its only other memory.
//
// `backwards` is the text from its last token to its first, and then `context` breaks. A token is a big-endian int32,
// so that bytes compare as tokens do. A break is -1: it sorts after every token, and has no place in `order`.
void sort_contexts(std::span<const uint8_t> backwards, int context, std::span<int> order);

}  // namespace drafttree
