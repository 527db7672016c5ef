// A CORBA peer for the proxy's tests, built on omniORB. Without arguments it serves a Counter. Otherwise it is the
// client, and its arguments are an object reference and the calls to make.
#include "counter.hh"

#include <atomic>
#include <iostream>
#include <string>

struct Servant : POA_Counter {
    std::atomic<CORBA::Long> sum{0};
    CORBA::Long add(CORBA::Long amount, const Counter::Ballast &) override { return sum += amount; }
    CORBA::Long total() override { return sum; }
    void bump() override { sum += 100; }
};

static void serve(CORBA::ORB_ptr orb) {
    PortableServer::POA_var poa = PortableServer::POA::_narrow(orb->resolve_initial_references("omniINSPOA"));
    poa->activate_object_with_id(*PortableServer::string_to_ObjectId("counter"), new Servant);
    poa->the_POAManager()->activate();
    orb->run();
}

static std::string call(Counter_ptr counter, const std::string &name) {
    Counter::Ballast load;
    load.length(name == "add-much" ? 100000 : 0);
    try {
        if (name == "bump") {
            counter->bump();
            return "sent";
        }
        return std::to_string(name == "total" ? counter->total() : counter->add(1, load));
    } catch (CORBA::SystemException &error) {
        const char *completions[] = {" yes", " no", " maybe"};
        return std::string(error._name()) + completions[error.completed()];
    }
}

int main(int count, char **arguments) {
    CORBA::ORB_var orb = CORBA::ORB_init(count, arguments);
    if (count == 1) {
        serve(orb);
        return 0;
    }
    CORBA::Object_var object = orb->string_to_object(arguments[1]);
    Counter_var counter = Counter::_narrow(object);
    for (int index = 2; index < count; index++)
        std::cout << call(counter, arguments[index]) << std::endl;
}
