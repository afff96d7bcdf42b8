#pragma once

void impose_limit(int value);

// The smaller of `value` and the imposed limit.
int limited(int value);
