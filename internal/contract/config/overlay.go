package config

import "reflect"

// Over returns base with the fields that c's file has laid over it. Sections and
// maps are merged, and any other value replaces the old one, a list too.
func (c Config) Over(base Config) (Config, error) {
	var below, above map[string]any
	// A Config always has a JSON form.
	_, _ = convert(base, &below), convert(c, &above)
	var merged Config
	err := convert(lay(above, lay(c.zeros, below)), &merged)
	return merged, err
}

func lay(above, below map[string]any) map[string]any {
	if below == nil {
		below = map[string]any{}
	}
	for key, value := range above {
		if section, ok := value.(map[string]any); ok {
			old, _ := below[key].(map[string]any)
			value = lay(section, old)
		}
		below[key] = value
	}
	return below
}

// zerosOf returns the part of a file's tree that is false, 0, "" or [], or nil.
func zerosOf(tree any) (zeros map[string]any) {
	fields, _ := tree.(map[string]any)
	for key, value := range fields {
		list, isList := value.([]any)
		if section := zerosOf(value); section != nil {
			value = section
		} else if value == nil || !reflect.ValueOf(value).IsZero() && (!isList || len(list) > 0) {
			continue
		}
		zeros = lay(map[string]any{key: value}, zeros)
	}
	return zeros
}
