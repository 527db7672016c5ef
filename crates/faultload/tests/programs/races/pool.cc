// Workers take jobs from a queue. Unless an argument mends it, a worker lets go of the lock between its test and its pop.
#include <cstdio>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

class JobQueue {
    std::mutex mutex;
    std::deque<int> jobs{1, 2, 3, 4, 5};

  public:
    std::optional<int> take(bool is_mended) {
        std::unique_lock lock(mutex);
        if (jobs.empty()) return {};
        if (!is_mended) {
            lock.unlock();
            lock.lock();
        }
        int job = jobs.at(0); // RACE
        jobs.pop_front();
        return job;
    }
};

int main(int argc, char **) {
    JobQueue queue;
    int sums[3] = {};
    std::vector<std::thread> workers;
    for (int &sum : sums) {
        workers.emplace_back([&] {
            while (auto job = queue.take(argc > 1)) sum += *job;
        });
    }
    for (auto &worker : workers) worker.join();
    std::printf("%d\n", sums[0] + sums[1] + sums[2]);
}
