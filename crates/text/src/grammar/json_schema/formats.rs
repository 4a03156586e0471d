//! The values of `format` that constrain a string. The others, such as `path` or `password`, only annotate.
//! So does `regex`, whose values are no regular language.

const HEX: &str = "[0-9a-fA-F]";
const LABEL: &str = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
const OCTET: &str = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
const TIME: &str = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
const DATE: &str = concat!(
    r"(?!0000)(?:\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29)",
);
const POINTER: &str = "(?:/(?:[^/~]|~[01])*)*";

/// A pattern for the format, from its RFC's grammar. It leaves out rare forms, such as leap seconds and
/// quoted mailboxes, that many parsers refuse.
pub(super) fn pattern(format: &str) -> Option<String> {
    let uuid = |third: &str, fourth: &str| {
        format!("{HEX}{{8}}-{HEX}{{4}}-{third}{HEX}{{3}}-{fourth}{HEX}{{3}}-{HEX}{{12}}")
    };
    let body = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => {
            let time = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)";
            format!(r"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{time})?|{time}|\d+W)")
        }
        "email" | "idn-email" => {
            let atom = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
            format!(r"(?=[^@]{{1,64}}@)(?=.{{1,254}}$){atom}(?:\.{atom})*@{LABEL}(?:\.{LABEL})*")
        }
        "hostname" | "idn-hostname" => format!(r"(?=.{{1,253}}$){LABEL}(?:\.{LABEL})*"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        "uri" | "iri" => uri(false),
        "uri-reference" | "iri-reference" => uri(true),
        "json-pointer" => POINTER.into(),
        "relative-json-pointer" => format!(r"(?:0|[1-9]\d*)(?:#|{POINTER})"),
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "base64" | "byte" => "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?".into(),
        "base64url" => r"(?:[\w-]{4})*(?:[\w-]{2}(?:==)?|[\w-]{3}=?)?".into(),
        _ => return None,
    };
    Some(format!("^(?:{body})$"))
}

fn ipv4() -> String {
    format!(r"{OCTET}(?:\.{OCTET}){{3}}")
}

fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let up_to = |count: usize| match count {
        0 => String::new(),
        _ => format!("(?:{group}(?::{group}){{0,{}}})?", count - 1),
    };
    let shortened: String =
        (0..8).map(|before| format!("|{}::{}", up_to(before), up_to(7 - before))).collect();
    format!("(?:{group}(?::{group}){{7}}{shortened}|::ffff:{})", ipv4())
}

fn uri(may_be_relative: bool) -> String {
    let one_of = |more: &str| format!(r"(?:[\w.~!$&'()*+,;={more}-]|%{HEX}{{2}})");
    let (path, segment) = (one_of(":@/"), one_of(":@"));
    let authority = format!(r"(?:{}*@)?(?:{}*|\[{}\])(?::\d{{1,5}})?", one_of(":"), one_of(""), ipv6());
    let absolute = format!("//{authority}(?:/{path}*)?|/(?:{segment}{path}*)?");
    let mut start = format!("[A-Za-z][A-Za-z0-9+.-]*:(?:{absolute}|(?:{segment}{path}*)?)");
    if may_be_relative {
        start += &format!("|{absolute}|(?:{}+(?:/{path}*)?)?", one_of("@"));
    }
    format!(r"(?:{start})(?:\?{0}*)?(?:#{0}*)?", one_of(":@/?"))
}
