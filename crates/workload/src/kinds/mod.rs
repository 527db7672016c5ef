//! The kinds of workload. To add one, write its file in this folder and give it a line here.

spec::kinds! {
    /// The kind of a workload, with the keys that only that kind has.
    pub enum WorkloadKind: dyn crate::kind::WorkloadKindBehavior {
        "http" => Http(http::HttpWorkload),
        "scenario" => Scenario(scenario::ScenarioWorkload),
        "redis" => Redis(redis::RedisWorkload),
        "etcd" => Etcd(etcd::EtcdWorkload),
        "postgres" => Postgres(postgres::PostgresWorkload),
        "mysql" => Mysql(mysql::MysqlWorkload),
        "command" => Command(command::CommandWorkload),
        "tpcc" => Tpcc(tpcc::TpccWorkload),
        "dht" => Dht(dht::DhtWorkload),
    }
}
