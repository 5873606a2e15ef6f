#pragma once

#include "checkpoint/model_folder.h"

// The tensors of an n-gram table: its rows, whole or in numbered shards, and three for its hash.
namespace inphase {

/// All that the folder holds of them. Refuses rows that do not make up the table.
std::vector<const StoredWeight*> stored_table(const ModelFolder& folder, const NgramTable& table);

/// Maps the rows into memory. As in transformers, a stored hash replaces the config's.
void open_table(const ModelFolder& folder, NgramTable& table);

/// For the export of a model with random weights.
std::vector<PendingTensor> random_table(const NgramTable::Spec& spec);

}  // namespace inphase
