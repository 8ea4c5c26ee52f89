// Writes llama.cpp's activations as a dump for `residuum verify --against`.
//
//     c++ -std=c++17 -O2 llama_dump.cpp -o llama_dump -lllama -lggml -lggml-base
//     ./llama_dump model.gguf 19556,28,905 dump.safetensors
//     residuum verify --model model.gguf --tokens 19556,28,905 --against dump.safetensors
//
// It takes token ids, so that a tokenizer or a beginning-of-text token cannot come between the two.

#include <ggml-backend.h>
#include <llama.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <regex>
#include <sstream>
#include <string>
#include <vector>

struct Tensor {
    std::string shape;
    std::vector<float> values;
};
using Dump = std::map<std::string, Tensor>;

// A node may be a view with gaps between its rows, and its buffer may be on a GPU.
static Tensor copy_of(const ggml_tensor *node) {
    std::vector<char> bytes(ggml_nbytes(node));
    ggml_backend_tensor_get(node, bytes.data(), 0, bytes.size());
    // ggml lists the innermost axis first, and safetensors lists it last.
    const int64_t *size = node->ne;
    Tensor tensor{std::to_string(size[2]) + "," + std::to_string(size[1]) + "," + std::to_string(size[0]), {}};
    for (int64_t plane = 0; plane < size[2]; plane++) {
        for (int64_t row = 0; row < size[1]; row++) {
            auto *first = reinterpret_cast<const float *>(bytes.data() + plane * node->nb[2] + row * node->nb[1]);
            tensor.values.insert(tensor.values.end(), first, first + size[0]);
        }
    }
    return tensor;
}

// llama.cpp first asks whether a node is wanted, and calls again once it has computed it.
static bool watch(ggml_tensor *node, bool is_asking, void *state) {
    // Attention's weights grow with the square of the length, and `kqv_out` shows their faults too.
    static const std::regex wanted(R"((?!node_|kq-|kq_soft_max|kqv-|norm|_)\w+(-\d+)?)");
    if (is_asking) {
        return node->type == GGML_TYPE_F32 && node->nb[0] == sizeof(float) && std::regex_match(node->name, wanted);
    }
    // Several nodes in a row may have one name, such as a product and then its bias. The last counts.
    Dump &dump = *static_cast<Dump *>(state);
    const std::string name = node->name;
    if (dump.count(name)) {
        // Phi-3 scales its queries, and GPT-NeoX adds the stream to its MLP's output, under the same name.
        const bool adds_rows = node->op == GGML_OP_ADD && node->src[1]->ne[1] > 1;
        if (node->op == GGML_OP_SCALE && name.rfind("Qcur", 0) == 0) return true;
        if (adds_rows && name.rfind("ffn_out", 0) == 0) return true;
        if (node->op == GGML_OP_ROPE) dump[name + " (before rope)"] = dump[name];
    }
    dump[name] = copy_of(node);
    return true;
}

static void save(const Dump &dump, const std::string &path) {
    std::ostringstream entries;
    uint64_t end = 0;
    for (const auto &[name, tensor] : dump) {
        const uint64_t start = end;
        end += tensor.values.size() * sizeof(float);
        entries << (start ? ",\"" : "{\"") << name << R"(":{"dtype":"F32","shape":[)" << tensor.shape
                << R"(],"data_offsets":[)" << start << "," << end << "]}";
    }
    const std::string header = entries.str() + "}", partial = path + ".partial";
    const uint64_t header_size = header.size();
    std::ofstream file;
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.open(partial, std::ios::binary);
    file.write(reinterpret_cast<const char *>(&header_size), sizeof header_size) << header;
    for (const auto &[name, tensor] : dump) {
        file.write(reinterpret_cast<const char *>(tensor.values.data()), tensor.values.size() * sizeof(float));
    }
    file.close();
    std::filesystem::rename(partial, path);
}

static void run(const std::string &model_path, const std::string &ids, const std::string &out) {
    if (std::filesystem::exists(out)) throw std::runtime_error(out + " exists");
    if (ids.empty() || ids.find_first_not_of("0123456789,") != ids.npos) throw std::runtime_error("expected ids: 5,17");
    std::vector<llama_token> tokens;
    std::istringstream list(ids);
    for (std::string id; std::getline(list, id, ',');) tokens.push_back(std::stoi(id));

    ggml_backend_load_all();
    llama_model *model = llama_model_load_from_file(model_path.c_str(), llama_model_default_params());
    if (!model) throw std::runtime_error("cannot load " + model_path);

    Dump dump;
    llama_context_params settings = llama_context_default_params();
    // In a smaller batch, each part of the prompt would replace the nodes of the part before it.
    settings.n_ctx = settings.n_batch = settings.n_ubatch = tokens.size();
    settings.cb_eval = watch;
    settings.cb_eval_user_data = &dump;
    llama_context *context = llama_init_from_model(model, settings);

    // The last layer computes only the positions whose logits are asked for, so all of them are.
    llama_batch batch = llama_batch_get_one(tokens.data(), tokens.size());
    std::vector<int8_t> wants_logits(tokens.size(), true);
    batch.logits = wants_logits.data();
    if (!context || llama_decode(context, batch) != 0) throw std::runtime_error("cannot run these tokens");
    save(dump, out);
}

int main(int count, char **arguments) try {
    if (count != 4) throw std::runtime_error("usage: llama_dump MODEL.gguf ID,ID,... DUMP.safetensors");
    run(arguments[1], arguments[2], arguments[3]);
} catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << "\n";
    return 2;
}
