#pragma once

#include "common/constants.h"

int answer();
