# Turns readelf's dump of check-interface's probe into a line for each public type, field, constant and function.
# The compiler's own record cannot miss a field, as a reader of C could.

/^ *<[0-9]+><[0-9a-f]+>: .*\(DW_TAG_/ {
    split($1, place, /[<>]+/)
    depth = place[2]
    entry = place[3]
    entries[++entry_count] = entry
    tag[entry] = substr($NF, 9, length($NF) - 9)
    open[depth] = entry
    if (depth > 1)
        child[open[depth - 1], ++child_count[open[depth - 1]]] = entry
}
$2 ~ /^DW_AT_name/ { name[entry] = $0; sub(/.*: /, "", name[entry]) }
$2 ~ /^DW_AT_type/ { type[entry] = substr($NF, 4, length($NF) - 4) }
$2 ~ /^DW_AT_byte_size/ { size[entry] = decimal($NF) }
$2 ~ /^DW_AT_(data_member_location|const_value|count)/ { value[entry] = decimal($NF) }
$2 ~ /^DW_AT_upper_bound/ { value[entry] = decimal($NF) + 1 }

function decimal(text,    i, number) {
    if (text !~ /^0x/)
        return text
    for (i = 3; i <= length(text); i++)
        number = 16 * number + index("123456789abcdef", substr(text, i, 1))
    return sprintf("%.0f", number)
}

function spell(t,    i, list) {
    if (t == "")
        return "void"
    if (t in name)
        return (tag[t] == "structure_type" ? "struct " : "") name[t]
    if (tag[t] == "pointer_type")
        return spell(type[t]) " *"
    if (tag[t] == "const_type")
        return spell(type[t]) " const"
    for (i = 1; i <= child_count[t]; i++)
        list = list (i > 1 ? ", " : "") (tag[t] == "array_type" ? value[child[t, i]] : spell(type[child[t, i]]))
    return spell(type[t]) (tag[t] == "array_type" ? "[" list "]" : " (" list ")")
}

function describe_type(title, t,    i, part) {
    if (!(t in size) || !child_count[t]) {
        print title " is " spell(t)
        return
    }
    print title " has " size[t] " bytes"
    for (i = 1; i <= child_count[t]; i++) {
        part = child[t, i]
        if (tag[part] == "enumerator") {
            print title " " name[part] " = " value[part]
            is_listed[part] = 1
        } else if (tag[part] == "member" && !(type[part] in name) && type[part] in size && child_count[type[part]]) {
            describe_type(title " ." name[part] " at " value[part] + 0, type[part])
        } else if (tag[part] == "member") {
            print title " ." name[part] " at " value[part] + 0 " is " spell(type[part])
        }
    }
}

END {
    for (n = 1; n <= entry_count; n++) {
        e = entries[n]
        if (!(e in name))
            continue
        if (name[e] ~ /^probe_/)
            print substr(name[e], 7) " is " spell(type[type[e]])
        else if (name[e] ~ /^engine_/ && tag[e] == "typedef")
            describe_type(name[e], type[e])
        else if (name[e] ~ /^engine_/ && tag[e] ~ /^(structure|union|enumeration)_type/ && e in size)
            describe_type(name[e] "(tag)", e)
    }
    for (n = 1; n <= entry_count; n++)
        if (tag[entries[n]] == "enumerator" && name[entries[n]] ~ /^ENGINE_/ && !(entries[n] in is_listed))
            print name[entries[n]] " = " value[entries[n]]
}
