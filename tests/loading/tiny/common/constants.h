// The families include this header, and the common files do not.
#pragma once

constexpr int kFromHeader = 2;
