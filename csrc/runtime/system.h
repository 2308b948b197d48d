// Declares the services that Windows and the POSIX systems offer in different ways.
#pragma once

#include <cstdint>

namespace forerun {

// Starts to read [begin, end) of a mapped file from disk, and does not wait.
void will_need(const uint8_t* begin, const uint8_t* end);

// Sleeps for well under a millisecond.
void nap();

int64_t process_id();

}  // namespace forerun
