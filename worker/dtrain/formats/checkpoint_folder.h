#pragma once

// Score has moved. Programs may go on including it from here.
#include "dtrain/score.h"
