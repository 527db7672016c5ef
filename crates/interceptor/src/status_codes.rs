//! The error codes that a rule can name for HTTP, gRPC, MySQL and GIOP.

const CORBA_SYSTEM_EXCEPTIONS: &str = "\
    UNKNOWN BAD_PARAM NO_MEMORY IMP_LIMIT COMM_FAILURE INV_OBJREF NO_PERMISSION INTERNAL MARSHAL \
    INITIALIZE NO_IMPLEMENT BAD_TYPECODE BAD_OPERATION NO_RESOURCES NO_RESPONSE PERSIST_STORE BAD_INV_ORDER TRANSIENT \
    FREE_MEM INV_IDENT INV_FLAG INTF_REPOS BAD_CONTEXT OBJ_ADAPTER DATA_CONVERSION OBJECT_NOT_EXIST \
    TRANSACTION_REQUIRED TRANSACTION_ROLLEDBACK INVALID_TRANSACTION INV_POLICY CODESET_INCOMPATIBLE REBIND TIMEOUT \
    TRANSACTION_UNAVAILABLE TRANSACTION_MODE BAD_QOS";

pub fn is_corba_system_exception(name: &str) -> bool {
    CORBA_SYSTEM_EXCEPTIONS.split(' ').any(|known| known.eq_ignore_ascii_case(name))
}

/// The names of gRPC's error statuses, in the order of their numbers, which start at 1.
const GRPC_STATUSES: &str = "CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND ALREADY_EXISTS \
    PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE \
    DATA_LOSS UNAUTHENTICATED";

/// Returns the number of a gRPC error status that is given by name or by number.
pub fn parse_grpc_status(code: &str) -> Option<u16> {
    let is_meant = |(number, name): &(u16, &str)| name.eq_ignore_ascii_case(code) || code.parse() == Ok(*number);
    (1..).zip(GRPC_STATUSES.split(' ')).find(is_meant).map(|(number, _)| number)
}

/// Parses a final HTTP status, from 200 to 599.
pub fn parse_http_status(code: &str) -> Option<u16> {
    code.parse().ok().filter(|status| (200..600).contains(status))
}

/// MySQL's `ER_LOCK_DEADLOCK`, which promises that the whole transaction was rolled back.
pub const MYSQL_DEADLOCK: u16 = 1213;

/// Parses the number of a MySQL server's error. Clients keep two ranges for their own, and refuse those from a server.
pub fn parse_mysql_error(code: &str) -> Option<u16> {
    code.parse().ok().filter(|number| matches!(number, 1000..2000 | 3000..5000 | 6000..=0xfffe))
}

/// Returns the SQLSTATE that a MySQL server sends with an error, by which some clients classify it.
pub fn mysql_sqlstate(number: u16) -> &'static str {
    match number {
        1040 => "08004",
        1043 | 1047 | 1053 | 1152..=1161 => "08S01",
        1045 => "28000",
        1048 | 1062 | 1451 | 1452 => "23000",
        1044 | 1049 | 1064 | 1142 | 1203 | 1226 | 1227 => "42000",
        1054 => "42S22",
        1146 => "42S02",
        MYSQL_DEADLOCK => "40001",
        1264 => "22003",
        1317 | 1927 | 1969 => "70100",
        1406 => "22001",
        1792 => "25006",
        _ => "HY000",
    }
}
