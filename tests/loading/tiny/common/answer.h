#pragma once

constexpr int kFromHeader = 2;

int answer();
