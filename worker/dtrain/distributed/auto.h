#pragma once

// This header has moved. Programs may go on including it from here.
#include "dtrain/auto.h"
