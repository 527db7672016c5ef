// Bugs in error paths, each with a mended twin: planted_cpp NAME [mended]. A comment marks the line of each finding.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <memory>
#include <string>

namespace fs = std::filesystem;

static bool mended;

static void require(bool holds, const char *what) {
    if (!holds) throw std::runtime_error(what);
}

static void save_text(const char *path, const std::string &text) {
    std::ofstream out(path);
    out << text;
    out.close();
    require(out.good(), path);
}

static void flush_in_destructor() {
    std::ofstream out("out");
    require(out.is_open(), "out");
    out << "one line of the report\n";
    if (mended) {
        out.close();
        require(out.good(), "out");
    }
} // bug: flush_in_destructor

static void getline_error_as_end() {
    std::ifstream in("in");
    require(in.is_open(), "in");
    int count = 0;
    for (std::string line; std::getline(in, line);) count++; // bug: getline_error_as_end
    require(!mended || !in.bad(), "in");
    save_text("out", std::to_string(count));
}

static void catch_all() {
    try {
        fs::create_directory("spool"); // bug: catch_all
    } catch (...) {
        if (mended) throw;
    }
}

static void ignored_error_code() {
    save_text("draft", "new settings\n");
    std::error_code error;
    fs::rename("draft", "kept", error); // bug: ignored_error_code
    require(!mended || !error, "kept");
}

static void closed_twice() {
    std::unique_ptr<FILE, int (*)(FILE *)> in(std::fopen("in", "r"), [](FILE *file) { return std::fclose(file); });
    require(in != nullptr, "in");
    int first = std::fgetc(in.get()); // bug: closed_twice
    if (first == EOF) {
        if (!mended) std::fclose(in.get());
        throw std::runtime_error("in");
    }
    save_text("out", std::to_string(first));
}

template <class Value> struct RecordWriter {
    FILE *file;

    bool append(const Value &value) {
        return std::fwrite(&value, sizeof value, 1, file) == 1 && std::fflush(file) == 0; // bug: ignored_result
    }
};

static void ignored_result() {
    RecordWriter<long> writer{std::fopen("out", "w")};
    require(writer.file, "out");
    for (long record = 0; record < 3; record++) {
        if (mended) require(writer.append(record), "out");
        else writer.append(record);
    }
    require(std::fclose(writer.file) == 0, "out");
}

int main(int argc, char **argv) {
    mended = argc > 2;
    std::map<std::string, void (*)()> subjects{
        {"flush_in_destructor", flush_in_destructor},
        {"getline_error_as_end", getline_error_as_end},
        {"catch_all", catch_all},
        {"ignored_error_code", ignored_error_code},
        {"closed_twice", closed_twice},
        {"ignored_result", ignored_result},
    };
    try {
        subjects.at(argv[1])();
    } catch (const std::exception &error) {
        std::cerr << error.what() << '\n';
        return 1;
    }
}
