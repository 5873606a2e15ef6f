#pragma once

// The slow headers that nearly every file needs.
#include <ATen/ATen.h>

#include <filesystem>
#include <nlohmann/json.hpp>
